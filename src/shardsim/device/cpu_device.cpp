#include "shardsim/device/cpu_device.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/device/block_cache.h"
#include "shardsim/device/work_queue.h"

namespace shardsim {
namespace {

// Phases of a step use different sizes, so a steady step needs more than its peak.
constexpr BlockCache::Limit kCpuCacheLimit{.peak_multiple = 3, .allowance_bytes = 16U << 20U};

struct CpuEvent final : Event {
  explicit CpuEvent(std::shared_ptr<WorkQueue> recorded)
      : queue(std::move(recorded)), position(queue->end_position()) {}

  std::shared_ptr<WorkQueue> queue;
  std::int64_t position;
};

const CpuEvent& as_cpu_event(const std::shared_ptr<Event>& event) {
  const auto* cpu_event = dynamic_cast<const CpuEvent*>(event.get());
  if (cpu_event == nullptr) throw InvariantError("a CPU stream needs an event of a CPU stream");
  return *cpu_event;
}

class CpuAllocation final : public Allocation {
 public:
  CpuAllocation(std::shared_ptr<BlockCache> cache, std::shared_ptr<Block> block,
                std::size_t size_bytes, DeviceId device, const char* label)
      : Allocation(block->data(), size_bytes, device, label),
        cache_(std::move(cache)),
        block_(std::move(block)) {}

  ~CpuAllocation() override {
    if (users_.empty()) {
      cache_->give_back(std::move(block_));
      return;
    }
    // The last user to pass its present work hands the block back.
    const auto hold = give_back_later(std::move(cache_), std::move(block_));
    for (const auto& user : users_) user->keep_until_passed(hold);
  }

  void record_stream(Stream& stream) override {
    // Going through an event finds the queue behind a stream that wraps another.
    const std::shared_ptr<Event> event = stream.record();
    const auto& queue = as_cpu_event(event).queue;
    if (std::ranges::find(users_, queue) == users_.end()) users_.push_back(queue);
  }

 private:
  std::shared_ptr<BlockCache> cache_;
  std::shared_ptr<Block> block_;
  std::vector<std::shared_ptr<WorkQueue>> users_;
};

class CpuStream final : public Stream {
 public:
  CpuStream(CpuStreams mode, DeviceId device) : device_(device) {
    if (mode == CpuStreams::Threaded) thread_ = std::thread([this] { queue_->serve(); });
  }

  ~CpuStream() override {
    queue_->close();
    if (thread_.joinable()) thread_.join();
    cache_->close();
  }

  DeviceId device() const override { return device_; }

  std::shared_ptr<Allocation> allocate(std::size_t size_bytes, const char* label) override {
    std::shared_ptr<Block> block = cache_->take(size_bytes, [this](std::shared_ptr<Block> stale) {
      queue_->keep_until_passed(std::move(stale));
    });
    // On a thread, work of the block's last owner may still be using more of it.
    if (!thread_.joinable()) block->fence_off_after(size_bytes);
    return std::make_shared<CpuAllocation>(cache_, std::move(block), size_bytes, device_, label);
  }

  void enqueue(Work work) override { submit(host_part_of(std::move(work))); }

  std::shared_ptr<Event> record() override { return std::make_shared<CpuEvent>(queue_); }

  void wait(const std::shared_ptr<Event>& event, const char* /*label*/) override {
    const CpuEvent& point = as_cpu_event(event);
    if (point.queue == queue_) return;
    submit([queue = point.queue, position = point.position] { queue->await(position); });
  }

  void synchronize(const std::shared_ptr<Event>& event) override {
    const CpuEvent& point = as_cpu_event(event);
    point.queue->await(point.position);
  }

 private:
  void submit(std::function<void()> task) {
    if (thread_.joinable()) {
      queue_->push(std::move(task));
    } else {
      queue_->run_now(task);
    }
  }

  DeviceId device_;
  std::shared_ptr<WorkQueue> queue_ = std::make_shared<WorkQueue>();
  std::shared_ptr<BlockCache> cache_ = std::make_shared<BlockCache>(kCpuCacheLimit);
  std::thread thread_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(CpuStreams mode, std::int32_t index) : mode_(mode), id_{DeviceKind::Cpu, index} {}

  DeviceId id() const override { return id_; }

  std::unique_ptr<Stream> create_stream(std::string /*name*/) override {
    return std::make_unique<CpuStream>(mode_, id_);
  }

 private:
  CpuStreams mode_;
  DeviceId id_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(CpuStreams streams, std::int32_t index) {
  return std::make_unique<CpuDevice>(streams, index);
}

}  // namespace shardsim
