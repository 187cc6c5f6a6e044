// Stands in for the .cu files in a build without nvcc.

#include "shardsim/core/error.h"
#include "shardsim/kernels/gpu_sum.h"

namespace shardsim {

const GpuKernels& cuda_kernels() {
  throw EnvironmentError(
      "this build has no CUDA kernels: nvcc was not found, or was turned off\n"
      "  install the CUDA Toolkit, then build again with SHARDSIM_CUDA=ON");
}

GpuAdder cuda_adder() {
  static_cast<void>(cuda_kernels());
  return nullptr;
}

}  // namespace shardsim
