// A file of its own, so that only programs which ask for a GPU link the CUDA kernels.
#include "shardsim/device/gpu.h"
#include "shardsim/embeddings.h"

namespace shardsim {

std::unique_ptr<Device> make_cuda_device(std::int32_t index) {
  std::shared_ptr<Gpu> gpu = open_cuda_gpu(index);
  static_cast<void>(gpu->kernels());
  return make_gpu_device(std::move(gpu));
}

}  // namespace shardsim
