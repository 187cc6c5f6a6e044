#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/device/block_cache.h"
#include "shardsim/device/cuda/status.h"
#include "shardsim/device/gpu.h"

namespace shardsim {
namespace {

cudaMemLocation location_of_gpu(std::int32_t index) {
  cudaMemLocation location{};
  location.type = cudaMemLocationTypeDevice;
  location.id = index;
  return location;
}

/// One GPU's memory: managed blocks that prefer it, and a pool for scratch.
///
/// cudaFree may wait for the whole GPU, where a collective may be waiting for this very thread. So
/// a freed block is kept for the next request of its size, until the GPU has no queue left.
class CudaMemory final : public std::pmr::memory_resource {
 public:
  /// Never destroyed, since the CUDA runtime may shut down before the last tensor goes.
  [[nodiscard]] static CudaMemory& of_gpu(std::int32_t index) {
    static std::mutex mutex;
    static auto& by_index = *new std::map<std::int32_t, CudaMemory*>;
    const std::lock_guard lock(mutex);
    CudaMemory*& memory = by_index[index];
    if (memory == nullptr) memory = new CudaMemory(index);
    return *memory;
  }

  [[nodiscard]] cudaMemPool_t scratch_pool() const { return scratch_pool_; }

  void note_queue_made() {
    const std::lock_guard lock(mutex_);
    ++queue_count_;
  }

  void note_queue_destroyed() {
    const std::lock_guard lock(mutex_);
    if (--queue_count_ == 0) free_kept_blocks();
  }

 private:
  explicit CudaMemory(std::int32_t index) : index_(index) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = location_of_gpu(index);
    require_cuda(cudaMemPoolCreate(&scratch_pool_, &properties), "making a memory pool");
    // By default a pool gives its memory back at every synchronisation.
    std::uint64_t kept_bytes = UINT64_MAX;
    require_cuda(
        cudaMemPoolSetAttribute(scratch_pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "setting up a memory pool");
    // By default it may also make one stream wait for another, which can deadlock collectives.
    int may_add_waits = 0;
    require_cuda(cudaMemPoolSetAttribute(scratch_pool_, cudaMemPoolReuseAllowInternalDependencies,
                                         &may_add_waits),
                 "setting up a memory pool");
  }

  // CUDA aligns every allocation to at least 256 bytes.
  void* do_allocate(std::size_t size_bytes, std::size_t /*alignment*/) override {
    const std::size_t capacity = block_capacity(size_bytes);
    {
      const std::lock_guard lock(mutex_);
      if (const auto kept = kept_blocks_.extract(capacity)) return kept.mapped();
    }
    require_cuda(cudaSetDevice(index_), "choosing the GPU");
    void* data = nullptr;
    const cudaError_t status = cudaMallocManaged(&data, capacity, cudaMemAttachGlobal);
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      throw std::bad_alloc();
    }
    require_cuda(status, "allocating managed memory");
#if CUDART_VERSION >= 13000
    const cudaMemLocation location = location_of_gpu(index_);
#else
    const int location = index_;
#endif
    // Only advice: where it is refused, pages still move to whoever touches them.
    if (cudaMemAdvise(data, capacity, cudaMemAdviseSetPreferredLocation, location) != cudaSuccess) {
      static_cast<void>(cudaGetLastError());
    }
    return data;
  }

  void do_deallocate(void* data, std::size_t size_bytes, std::size_t /*alignment*/) override {
    const std::lock_guard lock(mutex_);
    kept_blocks_.emplace(block_capacity(size_bytes), data);
    if (queue_count_ == 0) free_kept_blocks();
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  // A failure here was, or will be, reported by a call that can throw.
  void free_kept_blocks() {
    for (const auto& kept : kept_blocks_) static_cast<void>(cudaFree(kept.second));
    kept_blocks_.clear();
  }

  std::int32_t index_;
  cudaMemPool_t scratch_pool_ = nullptr;
  std::mutex mutex_;
  std::multimap<std::size_t, void*> kept_blocks_;
  std::int64_t queue_count_ = 0;
};

// A kernel's fault shows only later, in whichever call waits for it.
constexpr const char* kEarlierWork = "work on the GPU";

class CudaMark final : public GpuMark {
 public:
  /// Requires that the GPU of the stream that will record it is current.
  CudaMark() {
    require_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "making an event");
  }
  CudaMark(const CudaMark&) = delete;
  CudaMark& operator=(const CudaMark&) = delete;
  // CUDA keeps an event that has yet to pass for as long as it is needed.
  ~CudaMark() override { static_cast<void>(cudaEventDestroy(event_)); }

  [[nodiscard]] cudaEvent_t event() const { return event_; }

  bool has_passed() const override {
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    require_cuda(status, kEarlierWork);
    return true;
  }
  void await() const override { require_cuda(cudaEventSynchronize(event_), kEarlierWork); }

 private:
  cudaEvent_t event_ = nullptr;
};

class CudaQueue final : public GpuQueue {
 public:
  CudaQueue(std::int32_t gpu_index, std::int64_t filling_block_count)
      : gpu_index_(gpu_index),
        filling_block_count_(filling_block_count),
        memory_(CudaMemory::of_gpu(gpu_index)) {
    make_current();
    require_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
    memory_.note_queue_made();
  }
  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;

  ~CudaQueue() override {
    for (void* data : scratch_) static_cast<void>(cudaFreeAsync(data, stream_));
    static_cast<void>(cudaStreamSynchronize(stream_));
    for (const auto& buffer : pinned_) static_cast<void>(cudaFreeHost(buffer.data()));
    static_cast<void>(cudaStreamDestroy(stream_));
    memory_.note_queue_destroyed();
  }

  void* native() override { return stream_; }
  std::int64_t filling_block_count() override { return filling_block_count_; }

  std::byte* scratch(std::size_t size_bytes) override {
    if (size_bytes == 0) return nullptr;
    void* data = nullptr;
    require_cuda(cudaMallocFromPoolAsync(&data, size_bytes, memory_.scratch_pool(), stream_),
                 "allocating scratch memory");
    scratch_.push_back(data);
    return static_cast<std::byte*>(data);
  }

  void release_scratch() override {
    for (void* data : std::exchange(scratch_, {})) {
      require_cuda(cudaFreeAsync(data, stream_), "freeing scratch memory");
    }
  }

  void fill(void* to, std::uint8_t byte, std::size_t size_bytes) override {
    if (size_bytes > 0) require_cuda(cudaMemsetAsync(to, byte, size_bytes, stream_), "a fill");
  }

  // With cudaMemcpyDefault the addresses tell the direction, as managed ones need.
  void copy(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    require_cuda(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, stream_), "a copy");
  }

  void upload(void* to, const void* from, std::size_t size_bytes) override {
    for (std::size_t done = 0; done < size_bytes;) {
      const std::span<std::byte> stage = take_pinned(size_bytes - done);
      std::memcpy(stage.data(), static_cast<const std::byte*>(from) + done, stage.size());
      copy(static_cast<std::byte*>(to) + done, stage.data(), stage.size());
      done += stage.size();
    }
  }

  void download(void* to, const void* from, std::size_t size_bytes) override {
    for (std::size_t done = 0; done < size_bytes;) {
      const std::span<std::byte> stage = take_pinned(size_bytes - done);
      copy(stage.data(), static_cast<const std::byte*>(from) + done, stage.size());
      drain();
      std::memcpy(static_cast<std::byte*>(to) + done, stage.data(), stage.size());
      done += stage.size();
    }
  }

  std::shared_ptr<const GpuMark> mark() override {
    make_current();
    auto mark = std::make_shared<CudaMark>();
    require_cuda(cudaEventRecord(mark->event(), stream_), "recording an event");
    return mark;
  }

  void follow(const GpuMark& mark) override {
    make_current();
    require_cuda(cudaStreamWaitEvent(stream_, dynamic_cast<const CudaMark&>(mark).event(), 0),
                 "waiting for an event");
  }

  void drain() override {
    make_current();
    require_cuda(cudaStreamSynchronize(stream_), kEarlierWork);
    pinned_used_bytes_ = 0;
  }

  void make_current() override { require_cuda(cudaSetDevice(gpu_index_), "choosing the GPU"); }

 private:
  static constexpr std::size_t kLeastPinnedBytes = std::size_t{64} << 10U;
  static constexpr std::size_t kMostPinnedBytes = std::size_t{32} << 20U;

  /// Pinned memory that no command uses: `size_bytes` of it, or as much as one copy may take.
  std::span<std::byte> take_pinned(std::size_t size_bytes) {
    size_bytes = std::min(size_bytes, kMostPinnedBytes / 2);
    if (pinned_.empty() || pinned_.back().size() < 2 * size_bytes) {
      const std::size_t capacity = std::max(std::bit_ceil(2 * size_bytes), kLeastPinnedBytes);
      void* data = nullptr;
      require_cuda(cudaMallocHost(&data, capacity), "allocating pinned memory");
      pinned_.emplace_back(static_cast<std::byte*>(data), capacity);
      pinned_used_bytes_ = 0;
    }
    if (pinned_used_bytes_ + size_bytes > pinned_.back().size()) drain();
    const std::span<std::byte> taken = pinned_.back().subspan(pinned_used_bytes_, size_bytes);
    pinned_used_bytes_ += (size_bytes + 63) / 64 * 64;
    return taken;
  }

  std::int32_t gpu_index_;
  std::int64_t filling_block_count_;
  CudaMemory& memory_;
  cudaStream_t stream_ = nullptr;
  std::vector<void*> scratch_;
  /// Only the last is in use. Freeing the outgrown ones could wait for the whole GPU.
  std::vector<std::span<std::byte>> pinned_;
  std::size_t pinned_used_bytes_ = 0;
};

std::unique_ptr<GpuQueue> make_cuda_queue(std::int32_t gpu_index,
                                          std::int64_t filling_block_count) {
  return std::make_unique<CudaQueue>(gpu_index, filling_block_count);
}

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
