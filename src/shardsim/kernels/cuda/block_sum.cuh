#pragma once

#include "shardsim/kernels/cuda/span.cuh"

namespace shardsim::SHARDSIM_GPU {

/// The sum of every thread's `term`, in an order that only the size of the block decides. All the
/// threads of a block of whole warps must call it, and all get the sum.
__device__ inline double block_sum(double term) {
  __shared__ Shared<double, kWarpSize> by_warp;
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    term += __shfl_xor_sync(kFullWarp, term, distance);
  }
  if (lane_index() == 0) by_warp.store(warp_index(), term);
  __syncthreads();
  double sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) sum += by_warp.load(warp);
  __syncthreads();
  return sum;
}

}  // namespace shardsim::SHARDSIM_GPU
