#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/cuda/launch.cuh"

namespace shardsim::SHARDSIM_GPU {

/// For each of `ids`, the first place in its group that has the same id. `groups` are ascending,
/// and an id outside them all is its own first. The result is scratch memory.
[[nodiscard]] Span<const std::int64_t> first_occurrences(Launcher& gpu,
                                                         Span<const std::int64_t> ids,
                                                         const std::vector<Range>& groups);

}  // namespace shardsim::SHARDSIM_GPU
