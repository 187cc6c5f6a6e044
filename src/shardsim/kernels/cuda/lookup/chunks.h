#pragma once

#include <cstdint>

namespace shardsim {

/// A GPU sums a row's gradients in chunks of this many, in the batch's order from the row's first,
/// and then adds the chunks in order. That is the CPU's sum for a row that has no more than this.
/// Inexact results depend on the value.
inline constexpr std::int64_t kGpuChunkIds = 256;

}  // namespace shardsim
