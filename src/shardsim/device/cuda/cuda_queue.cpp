#include "shardsim/device/cuda/cuda_queue.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "shardsim/device/cuda/cuda_memory.h"
#include "shardsim/device/cuda/status.h"

namespace shardsim {
namespace {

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

}  // namespace

std::unique_ptr<GpuQueue> make_cuda_queue(std::int32_t gpu_index,
                                          std::int64_t filling_block_count) {
  return std::make_unique<CudaQueue>(gpu_index, filling_block_count);
}

}  // namespace shardsim
