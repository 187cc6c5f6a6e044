#include "shardsim/embedding/cuda/shard_kernels.cuh"
#include "shardsim/embedding/parts.h"
#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/whole_rows.cuh"

namespace shardsim::SHARDSIM_GPU {

Parts make_parts() {
  Parts parts;
  parts.fused_kernel = make_fused_kernel();
  parts.dense_kernel = make_dense_kernel();
  parts.exchange_kernel = make_exchange_kernel();
  parts.route_kernel = make_route_kernel();
  parts.position_kernel = make_position_kernel();
  parts.pool_kernel = make_pool_kernel();
  parts.replica_kernel = make_replica_kernel();
  parts.make_remap_step = make_remap_step;
  parts.make_dense_math = make_dense_math;
  return parts;
}

const GpuKernels& kernels() {
  static constexpr GpuKernels kKernels{move_rows, make_parts};
  return kKernels;
}

}  // namespace shardsim::SHARDSIM_GPU

#ifdef __CUDACC__
const shardsim::GpuKernels& shardsim::cuda_kernels() { return on_cuda::kernels(); }
#endif
