// Host code, which every build needs: the emulator checks its launches with it too.

#include "shardsim/kernels/cuda/grid.h"

#include <fmt/core.h>

#include "shardsim/core/error.h"

namespace shardsim {

void require_legal_grid(const char* kernel, Grid grid) {
  constexpr std::int64_t kMostBlocks = 0x7FFFFFFF;
  constexpr std::int64_t kMostRows = 65535;
  constexpr int kMostThreads = 1024;
  if (0 <= grid.blocks && grid.blocks <= kMostBlocks && 0 <= grid.rows && grid.rows <= kMostRows &&
      1 <= grid.threads && grid.threads <= kMostThreads) {
    return;
  }
  throw InvariantError(fmt::format(
      "kernel {}: illegal launch of {} by {} blocks of {} threads; CUDA allows up to {} by {} "
      "blocks of 1 to {}",
      kernel, grid.blocks, grid.rows, grid.threads, kMostBlocks, kMostRows, kMostThreads));
}

}  // namespace shardsim
