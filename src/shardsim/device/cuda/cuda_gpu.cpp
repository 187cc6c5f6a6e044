#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/device/cuda/card.h"
#include "shardsim/device/cuda/status.h"

namespace shardsim {
namespace {

cudaDeviceProp properties_of_gpu(std::int32_t index) {
  cudaDeviceProp properties{};
  require_cuda(cudaGetDeviceProperties(&properties, index), "describing the GPU");
  return properties;
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(std::int32_t index, const GpuKernels& (*code)())
      : properties_(properties_of_gpu(index)),
        kernels_(code),
        card_(std::make_shared<CudaCard>(index)) {
    const auto require = [&](bool condition, const char* shortcoming) {
      if (condition) return;
      throw EnvironmentError(fmt::format("GPU {} ({}) {}", index, name(), shortcoming));
    };
    require(properties_.major >= 8, "is older than compute capability 8.0");
    require(properties_.memoryPoolsSupported != 0, "has no stream-ordered allocator");
  }

  std::string name() const override { return properties_.name; }
  const GpuKernels& kernels() const override { return kernels_(); }

  std::unique_ptr<GpuQueue> create_queue() override {
    // A multiprocessor holds up to 32 blocks. Fewer would leave it idle when blocks are small.
    return make_cuda_queue(card_, std::int64_t{32} * properties_.multiProcessorCount);
  }

  std::size_t free_bytes() override {
    card_->make_current();
    std::size_t free = 0;
    std::size_t total = 0;
    require_cuda(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
    return free;
  }

  std::byte* allocate(std::size_t size_bytes) override {
    card_->make_current();
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, size_bytes);
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      throw std::bad_alloc();
    }
    require_cuda(status, "allocating memory");
    return static_cast<std::byte*>(data);
  }

  // It may wait for the whole GPU. Streams cache their blocks, so a steady step never gets here.
  void deallocate(std::byte* data, std::size_t /*size_bytes*/) noexcept override {
    card_->try_to_make_current();
    static_cast<void>(cudaFree(data));
  }

 private:
  cudaDeviceProp properties_;
  const GpuKernels& (*kernels_)();
  std::shared_ptr<CudaCard> card_;
};

}  // namespace

CudaCard::~CudaCard() {
  if (scratch_pool_ == nullptr) return;
  try_to_make_current();
  for (cudaEvent_t event : idle_events_) static_cast<void>(cudaEventDestroy(event));
  for (const auto& [capacity, blocks] : idle_pinned_) {
    for (std::byte* block : blocks) static_cast<void>(cudaFreeHost(block));
  }
  static_cast<void>(cudaFreeHost(fault_slot_.fault));
  static_cast<void>(cudaFree(fault_slot_.is_taken));
  static_cast<void>(cudaMemPoolDestroy(scratch_pool_));
}

void CudaCard::make_current() const { require_cuda(cudaSetDevice(index_), "choosing the GPU"); }

void CudaCard::try_to_make_current() const noexcept { static_cast<void>(cudaSetDevice(index_)); }

void CudaCard::prepare(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  if (fault_slot_.fault != nullptr) return;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = index_;
  require_cuda(cudaMemPoolCreate(&scratch_pool_, &properties), "making a memory pool");
  // By default a pool may make one stream wait for another, which can deadlock collectives.
  int may_add_waits = 0;
  require_cuda(cudaMemPoolSetAttribute(scratch_pool_, cudaMemPoolReuseAllowInternalDependencies,
                                       &may_add_waits),
               "setting up a memory pool");

  void* data = nullptr;
  require_cuda(cudaMalloc(&data, sizeof(std::uint32_t)), "allocating memory");
  fault_slot_.is_taken = static_cast<std::uint32_t*>(data);
  require_cuda(cudaMemsetAsync(data, 0, sizeof(std::uint32_t), stream), "a fill");
  require_cuda(cudaStreamSynchronize(stream), "a fill");
  // Under unified addressing, kernels reach pinned memory at the host's own address.
  require_cuda(cudaMallocHost(&data, sizeof(GpuFault)), "allocating pinned memory");
  fault_slot_.fault = new (data) GpuFault;
}

std::shared_ptr<std::byte[]> CudaCard::take_pinned(std::size_t size_bytes) {
  constexpr std::size_t kPageBytes = 4096;
  const std::size_t capacity = std::bit_ceil(std::max(size_bytes, kPageBytes));
  void* data = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (std::vector<std::byte*>& idle = idle_pinned_[capacity]; !idle.empty()) {
      data = idle.back();
      idle.pop_back();
    }
  }
  if (data == nullptr) require_cuda(cudaMallocHost(&data, capacity), "allocating pinned memory");
  return {static_cast<std::byte*>(data), [card = shared_from_this(), capacity](std::byte* block) {
            const std::lock_guard lock(card->mutex_);
            card->idle_pinned_[capacity].push_back(block);
          }};
}

cudaEvent_t CudaCard::take_event() {
  const std::lock_guard lock(mutex_);
  cudaEvent_t event = nullptr;
  if (idle_events_.empty()) {
    require_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  } else {
    event = idle_events_.back();
    idle_events_.pop_back();
  }
  return event;
}

// A stream that waits for the event keeps to what it had recorded at the time of the call.
void CudaCard::give_back(cudaEvent_t event) {
  const std::lock_guard lock(mutex_);
  idle_events_.push_back(event);
}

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

std::vector<std::string> cuda_gpu_ids() {
  std::vector<std::string> ids(cuda_gpu_count());
  for (std::int32_t index = 0; index < count_of(ids); ++index) {
    const cudaDeviceProp properties = properties_of_gpu(index);
    ids[index].assign(properties.uuid.bytes, sizeof(properties.uuid.bytes));
  }
  return ids;
}

std::shared_ptr<Gpu> open_cuda_gpu(std::int32_t index, const GpuKernels& (*kernels)()) {
  if (const std::optional<std::string> reason = why_no_cuda()) throw EnvironmentError(*reason);
  if (index < 0 || index >= cuda_gpu_count()) {
    throw EnvironmentError(
        fmt::format("there is no GPU {}: CUDA finds {}", index, cuda_gpu_count()));
  }
  return std::make_shared<CudaGpu>(index, kernels);
}

}  // namespace shardsim
