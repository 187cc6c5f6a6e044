#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/exchange_kernel.h"

// Moves must seem to be made one after another, but a launch for each would cost more than the
// moves do. A *wave* is moves that cannot write to the same place, so they share a launch.
namespace shardsim {

/// Whether the vector at offset + stride × position lies within `size` elements.
[[nodiscard]] constexpr bool vector_fits(std::int64_t offset, std::int64_t stride,
                                         std::int64_t position, std::int64_t width,
                                         std::int64_t size) {
  __extension__ using Wide = __int128;
  const Wide begin = Wide{stride} * position + offset;
  return width >= 0 && begin >= 0 && begin + width <= size;
}

/// Throws ShapeError unless `vector_fits`.
void require_vector_fits(std::int64_t offset, std::int64_t stride, std::int64_t position,
                         std::int64_t width, std::int64_t size);

/// The waves in their order, as places in `moves`, without the moves that have no vectors. A vector
/// that has no index and lies outside its tensor is a ShapeError.
[[nodiscard]] std::vector<std::vector<std::int64_t>> waves_of(const Tensor<float>& from,
                                                              const Tensor<float>& to,
                                                              const std::vector<VectorMove>& moves);

}  // namespace shardsim
