#include <fmt/core.h>

#include "shardsim/core/error.h"
#include "shardsim/device/cuda/cuda_memory.h"
#include "shardsim/device/cuda/cuda_queue.h"
#include "shardsim/device/cuda/status.h"
#include "shardsim/device/gpu.h"

namespace shardsim {
namespace {

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(std::int32_t index) : index_(index) {
    require_cuda(cudaSetDevice(index), "choosing the GPU");
    require_cuda(cudaGetDeviceProperties(&properties_, index), "describing the GPU");
    require(properties_.major >= 8, "is older than compute capability 8.0");
    // Host work touches managed memory while other streams run kernels.
    require(properties_.concurrentManagedAccess != 0,
            "cannot share managed memory with the host while it runs (as under WSL)");
    require(properties_.memoryPoolsSupported != 0, "has no stream-ordered allocator");
  }

  std::string name() const override { return properties_.name; }
  std::pmr::memory_resource* memory() override { return &CudaMemory::of_gpu(index_); }

  std::unique_ptr<GpuQueue> create_queue() override {
    // A multiprocessor holds up to 32 blocks. Fewer would leave it idle when blocks are small.
    return make_cuda_queue(index_, std::int64_t{32} * properties_.multiProcessorCount);
  }

 private:
  void require(bool condition, const char* shortcoming) const {
    if (condition) return;
    throw EnvironmentError(fmt::format("GPU {} ({}) {}", index_, name(), shortcoming));
  }

  std::int32_t index_;
  cudaDeviceProp properties_{};
};

}  // namespace

std::optional<std::string> why_no_cuda() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return std::nullopt;
  // Without any driver, the status says that it is too old.
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) == cudaSuccess && driver_version == 0) {
    return "this machine has no CUDA driver";
  }
  return fmt::format("CUDA finds no GPU: {}", cudaGetErrorString(status));
}

std::int32_t cuda_gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::shared_ptr<Gpu> open_cuda_gpu(std::int32_t index) {
  if (const std::optional<std::string> reason = why_no_cuda()) throw EnvironmentError(*reason);
  if (index < 0 || index >= cuda_gpu_count()) {
    throw EnvironmentError(
        fmt::format("there is no GPU {}: CUDA finds {}", index, cuda_gpu_count()));
  }
  return std::make_shared<CudaGpu>(index);
}

}  // namespace shardsim
