// Stands in for cuda/ where the CUDA Toolkit was not found.

#include "shardsim/core/error.h"
#include "shardsim/device/gpu.h"

namespace shardsim {

std::optional<std::string> why_no_cuda() { return "this build was made without the CUDA Toolkit"; }

std::int32_t cuda_gpu_count() { return 0; }

std::vector<std::string> cuda_gpu_ids() { return {}; }

std::shared_ptr<Gpu> open_cuda_gpu(std::int32_t /*index*/, const GpuKernels& (* /*kernels*/)()) {
  throw EnvironmentError(*why_no_cuda());
}

}  // namespace shardsim
