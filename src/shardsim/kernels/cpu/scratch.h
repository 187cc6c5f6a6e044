#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::cpu {

/// The data of `scratch`, grown to at least `size` elements.
template <typename T>
[[nodiscard]] T* scratch_of(std::vector<T>& scratch, std::int64_t size) {
  if (count_of(scratch) < size) scratch.resize(size);
  return scratch.data();
}

}  // namespace shardsim::cpu
