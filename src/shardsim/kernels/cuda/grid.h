#pragma once

#include <cstdint>

namespace shardsim {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xFFFFFFFFU;

enum class MemoryAccess : std::uint8_t { Load, Store, Atomic };

/// The shape of a launch: `blocks` by `rows` blocks, of `threads` each.
struct Grid {
  std::int64_t blocks = 0;
  int threads = kWarpSize;
  std::int64_t rows = 1;
};

/// Throws InvariantError, naming the kernel, unless CUDA allows the shape or it has no blocks.
void require_legal_grid(const char* kernel, Grid grid);

}  // namespace shardsim
