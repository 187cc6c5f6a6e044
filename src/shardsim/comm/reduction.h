#pragma once

#include <cstddef>

#include "shardsim/comm/communicator.h"

namespace shardsim {

/// One step of an all-reduce: adds `terms` to `sums`, element by element. Each sum is rounded to
/// `type`, and integers wrap.
void add_elements(ElementType type, std::byte* sums, const std::byte* terms,
                  std::size_t size_bytes);

}  // namespace shardsim
