// A CUDA stream, with the memory that its commands need. Once sizes are steady it allocates
// nothing, and only `download` and `drain` wait for the GPU.

#include <algorithm>
#include <cstring>
#include <deque>
#include <string>
#include <unordered_map>
#include <utility>

#include "shardsim/device/cuda/card.h"
#include "shardsim/device/cuda/status.h"

namespace shardsim {
namespace {

// A kernel's fault shows only later, in whichever call waits for it.
constexpr const char* kEarlierWork = "work on the GPU";

/// As cudaMalloc aligns.
constexpr std::size_t padded_bytes(std::size_t size_bytes) {
  return (size_bytes + 255) / 256 * 256;
}

class CudaMark final : public GpuMark {
 public:
  explicit CudaMark(std::shared_ptr<CudaCard> card)
      : card_(std::move(card)), event_(card_->take_event()) {}
  CudaMark(const CudaMark&) = delete;
  CudaMark& operator=(const CudaMark&) = delete;
  ~CudaMark() override { card_->give_back(event_); }

  [[nodiscard]] cudaEvent_t event() const { return event_; }

  bool has_passed() const override {
    card_->make_current();
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    require_cuda(status, kEarlierWork);
    return true;
  }
  void await() const override {
    card_->make_current();
    require_cuda(cudaEventSynchronize(event_), kEarlierWork);
  }

 private:
  std::shared_ptr<CudaCard> card_;
  cudaEvent_t event_;
};

/// Device memory that is handed out in order and taken back all at once. A stream's commands run in
/// order, so later ones may reuse it without waiting.
class Arena {
 public:
  [[nodiscard]] std::size_t taken_bytes() const { return taken_bytes_; }

  [[nodiscard]] std::byte* take(std::size_t size_bytes, cudaMemPool_t pool, cudaStream_t stream) {
    size_bytes = padded_bytes(size_bytes);
    if (size_bytes > left_bytes_) {
      const std::size_t capacity = std::max({size_bytes, wanted_bytes_, taken_bytes_});
      void* data = nullptr;
      require_cuda(cudaMallocFromPoolAsync(&data, capacity, pool, stream),
                   "allocating scratch memory");
      blocks_.push_back(next_ = static_cast<std::byte*>(data));
      left_bytes_ = capacity;
      wanted_bytes_ = 0;
    }
    taken_bytes_ += size_bytes;
    left_bytes_ -= size_bytes;
    return std::exchange(next_, next_ + size_bytes);
  }

  /// If one block did not do, the next has room for all and a quarter more.
  void reset(cudaStream_t stream) {
    if (blocks_.size() > 1) {
      wanted_bytes_ = taken_bytes_ + taken_bytes_ / 4;
      free(stream);
    } else if (!blocks_.empty()) {
      next_ = blocks_.front();
      left_bytes_ += taken_bytes_;
    }
    taken_bytes_ = 0;
  }

  // A failure here was, or will be, reported by a call that can throw.
  void free(cudaStream_t stream) {
    for (void* block : std::exchange(blocks_, {})) static_cast<void>(cudaFreeAsync(block, stream));
    left_bytes_ = 0;
  }

 private:
  std::vector<std::byte*> blocks_;
  std::byte* next_ = nullptr;
  std::size_t left_bytes_ = 0;
  std::size_t taken_bytes_ = 0;
  std::size_t wanted_bytes_ = std::size_t{16} << 10U;
};

class CudaQueue final : public GpuQueue {
 public:
  CudaQueue(std::shared_ptr<CudaCard> card, std::int64_t filling_block_count)
      : card_(std::move(card)), filling_block_count_(filling_block_count) {
    card_->make_current();
    require_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
    card_->prepare(stream_);
  }
  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;

  ~CudaQueue() override {
    card_->try_to_make_current();
    scratch_.free(stream_);
    constant_memory_.free(stream_);
    static_cast<void>(cudaStreamSynchronize(stream_));
    static_cast<void>(cudaStreamDestroy(stream_));
  }

  void* native() override { return stream_; }
  std::int64_t filling_block_count() override { return filling_block_count_; }
  GpuFaultSlot fault_slot() override { return card_->fault_slot(); }

  std::byte* scratch(std::size_t size_bytes) override {
    return size_bytes == 0 ? nullptr : scratch_.take(size_bytes, card_->scratch_pool(), stream_);
  }

  const std::byte* constant(std::string_view bytes) override {
    if (bytes.empty()) return nullptr;
    std::string key(bytes);
    if (const auto known = constants_.find(key); known != constants_.end()) return known->second;
    std::byte* const copy = constant_memory_.take(bytes.size(), card_->scratch_pool(), stream_);
    upload(copy, bytes.data(), bytes.size());
    return constants_[std::move(key)] = copy;
  }

  void release_scratch() override {
    scratch_.reset(stream_);
    if (constant_memory_.taken_bytes() <= kMostConstantBytes) return;
    constants_.clear();
    constant_memory_.reset(stream_);
  }

  void fill(void* to, std::uint8_t byte, std::size_t size_bytes) override {
    if (size_bytes > 0) require_cuda(cudaMemsetAsync(to, byte, size_bytes, stream_), "a fill");
  }

  void copy(void* to, const void* from, std::size_t size_bytes) override {
    transfer(to, from, size_bytes, cudaMemcpyDeviceToDevice);
  }

  void upload(void* to, const void* from, std::size_t size_bytes) override {
    for (std::size_t done = 0; done < size_bytes; done += kMostCopyBytes) {
      const std::size_t part_bytes = std::min(size_bytes - done, kMostCopyBytes);
      std::byte* const stage = stage_for(part_bytes);
      std::memcpy(stage, static_cast<const std::byte*>(from) + done, part_bytes);
      transfer(static_cast<std::byte*>(to) + done, stage, part_bytes, cudaMemcpyHostToDevice);
    }
  }

  void download(void* to, const void* from, std::size_t size_bytes) override {
    for (std::size_t done = 0; done < size_bytes; done += kMostCopyBytes) {
      const std::size_t part_bytes = std::min(size_bytes - done, kMostCopyBytes);
      const auto stage = start_download(static_cast<const std::byte*>(from) + done, part_bytes);
      drain();
      std::memcpy(static_cast<std::byte*>(to) + done, stage.get(), part_bytes);
    }
  }

  std::shared_ptr<const std::byte[]> start_download(const void* from,
                                                    std::size_t size_bytes) override {
    const std::shared_ptr<std::byte[]> stage = card_->take_pinned(size_bytes);
    transfer(stage.get(), from, size_bytes, cudaMemcpyDeviceToHost);
    return stage;
  }

  std::shared_ptr<const GpuMark> mark() override {
    make_current();
    auto mark = std::make_shared<CudaMark>(card_);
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
  }

  void make_current() override { card_->make_current(); }

 private:
  static constexpr std::size_t kMostConstantBytes = std::size_t{4} << 20U;
  static constexpr std::size_t kLeastStageBytes = std::size_t{64} << 10U;
  static constexpr std::size_t kMostCopyBytes = std::size_t{16} << 20U;
  /// A host that is this far ahead of the GPU waits for it.
  static constexpr std::size_t kMostStagedBytes = std::size_t{256} << 20U;

  /// Pinned memory that uploads go through.
  struct Stage {
    std::shared_ptr<std::byte[]> data;
    std::size_t size_bytes = 0;
    std::shared_ptr<const GpuMark> end;  ///< After its last copy.
  };

  void transfer(void* to, const void* from, std::size_t size_bytes, cudaMemcpyKind kind) {
    if (size_bytes > 0)
      require_cuda(cudaMemcpyAsync(to, from, size_bytes, kind, stream_), "a copy");
  }

  std::byte* stage_for(std::size_t size_bytes) {
    size_bytes = padded_bytes(size_bytes);
    if (stages_.empty() || used_stage_bytes_ + size_bytes > stages_.back().size_bytes) {
      if (!stages_.empty()) stages_.back().end = mark();
      for (; !stages_.empty(); stages_.pop_front()) {
        if (staged_bytes_ > kMostStagedBytes) stages_.front().end->await();
        if (!stages_.front().end->has_passed()) break;
        staged_bytes_ -= stages_.front().size_bytes;
      }
      const std::size_t capacity = std::max(size_bytes, kLeastStageBytes);
      stages_.push_back({card_->take_pinned(capacity), capacity});
      staged_bytes_ += capacity;
      used_stage_bytes_ = 0;
    }
    return stages_.back().data.get() +
           std::exchange(used_stage_bytes_, used_stage_bytes_ + size_bytes);
  }

  std::shared_ptr<CudaCard> card_;
  std::int64_t filling_block_count_;
  cudaStream_t stream_ = nullptr;
  Arena scratch_;
  Arena constant_memory_;
  std::unordered_map<std::string, const std::byte*> constants_;
  std::deque<Stage> stages_;  ///< The last is being filled.
  std::size_t used_stage_bytes_ = 0;
  std::size_t staged_bytes_ = 0;
};

}  // namespace

std::unique_ptr<GpuQueue> make_cuda_queue(std::shared_ptr<CudaCard> card,
                                          std::int64_t filling_block_count) {
  return std::make_unique<CudaQueue>(std::move(card), filling_block_count);
}

}  // namespace shardsim
