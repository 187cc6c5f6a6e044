#pragma once

#include <fmt/core.h>

#include <string>

#include "shardsim/core/observer.h"

namespace shardsim::sim::checks {

/// The tile's rows, on axis 0, or its columns.
[[nodiscard]] inline Range extent_of(const Tile& tile, int axis) {
  return {tile.offsets[axis], tile.offsets[axis] + tile.sizes[axis]};
}

[[nodiscard]] inline std::string describe_tile(const Tile& tile) {
  return fmt::format("{} x {} at ({}, {}) on rank {}", tile.sizes[0], tile.sizes[1],
                     tile.offsets[0], tile.offsets[1], tile.rank);
}

}  // namespace shardsim::sim::checks
