#include "shardsim/kernels/cuda/prelude.cuh"
#include "shardsim/modules/cuda_parts.h"

namespace shardsim::SHARDSIM_GPU {

Parts make_parts() {
  Parts parts;
  return parts;
}

}  // namespace shardsim::SHARDSIM_GPU

#ifdef __CUDACC__
shardsim::Parts shardsim::make_cuda_parts() { return on_cuda::make_parts(); }
#endif
