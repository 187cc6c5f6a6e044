// A GPU's stream has two stages. Its tasks run in order on the host, as a CPU stream's do. A task
// that is a launch gives commands to the GPU's queue and is done; any other first drains that
// queue. So a point in the stream is a position among the tasks and then a mark in the queue.

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/device/block_cache.h"
#include "shardsim/device/gpu.h"
#include "shardsim/device/work_queue.h"

namespace shardsim {
namespace {

constexpr BlockCache::Limit kGpuCacheLimit{.peak_multiple = 2, .allowance_bytes = 64U << 20U};

/// The part of a stream that its events and allocations may outlive it with.
class GpuLane : public std::enable_shared_from_this<GpuLane> {
 public:
  explicit GpuLane(std::unique_ptr<GpuQueue> queue) : queue_(std::move(queue)) {}

  WorkQueue& tasks() { return tasks_; }
  GpuQueue& queue() { return *queue_; }

  /// Holds `object` until the commands given so far are done.
  void retain(std::shared_ptr<void> object) {
    const std::lock_guard lock(mutex_);
    if (!is_closed_) retained_.push_back({queue_->mark(), std::move(object)});
  }

  /// Holds `object` until the tasks pushed so far, and then their commands, are done.
  void keep_until_passed(std::shared_ptr<void> object) {
    tasks_.keep_until_passed(
        {nullptr, [lane = weak_from_this().lock(), object = std::move(object)](void*) {
           try {
             lane->retain(object);
           } catch (const std::exception&) {
             // A GPU that cannot mark has failed, and runs nothing more.
           }
         }});
  }

  void release_passed() {
    // Destroyed after the lock is released, since an object may free memory that this lane uses.
    std::vector<Retained> passed;
    const std::lock_guard lock(mutex_);
    while (!retained_.empty() && retained_.front().mark->has_passed()) {
      passed.push_back(std::move(retained_.front()));
      retained_.pop_front();
    }
  }

  /// Blocks until the mark of the event with this number, unless a later one has been waited for.
  void await(const GpuMark& mark, std::int64_t number) {
    if (number > awaited_number_) {
      mark.await();
      awaited_number_ = number;
    }
    release_passed();
    queue_->throw_any_fault();
  }

  /// Requires that no task is left.
  void close() {
    try {
      queue_->drain();
    } catch (const std::exception&) {
      // As with work that threw, only `synchronize` reports it.
    }
    std::deque<Retained> passed;
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    passed.swap(retained_);
  }

 private:
  struct Retained {
    std::shared_ptr<const GpuMark> mark;
    std::shared_ptr<void> object;
  };

  std::unique_ptr<GpuQueue> queue_;
  WorkQueue tasks_;
  std::mutex mutex_;
  std::deque<Retained> retained_;
  bool is_closed_ = false;
  std::atomic<std::int64_t> awaited_number_ = 0;
};

struct GpuEvent final : Event {
  /// Blocks until the stream has given the commands before this point.
  [[nodiscard]] const GpuMark& await_mark() const {
    lane->tasks().await(position);
    return *mark;
  }

  std::shared_ptr<GpuLane> lane;
  std::int64_t position = 0;
  std::int64_t number = 0;  ///< Counts the stream's events from 1.
  std::shared_ptr<const GpuMark> mark;
};

std::shared_ptr<const GpuEvent> as_gpu_event(const std::shared_ptr<Event>& event) {
  auto gpu_event = std::dynamic_pointer_cast<const GpuEvent>(event);
  if (!gpu_event) throw InvariantError("a GPU's stream needs an event of a GPU's stream");
  return gpu_event;
}

class GpuAllocation final : public Allocation {
 public:
  GpuAllocation(std::shared_ptr<BlockCache> cache, std::shared_ptr<Block> block,
                std::size_t size_bytes, DeviceId device, const char* label)
      : Allocation(block->data(), size_bytes, device, label),
        cache_(std::move(cache)),
        block_(std::move(block)) {}

  ~GpuAllocation() override {
    const auto hold = give_back_later(std::move(cache_), std::move(block_));
    for (const auto& user : users_) user->keep_until_passed(hold);
  }

  std::shared_ptr<Gpu> gpu() const override { return block_->gpu(); }

  void record_stream(Stream& stream) override;

 private:
  std::shared_ptr<BlockCache> cache_;
  std::shared_ptr<Block> block_;
  std::vector<std::shared_ptr<GpuLane>> users_;
};

class GpuStream final : public Stream {
 public:
  GpuStream(const std::shared_ptr<Gpu>& gpu, DeviceId device, CpuStreams mode)
      : device_(device),
        lane_(std::make_shared<GpuLane>(gpu->create_queue())),
        cache_(std::make_shared<BlockCache>(kGpuCacheLimit, gpu)) {
    if (mode == CpuStreams::Threaded) thread_ = std::thread([this] { lane_->tasks().serve(); });
  }

  ~GpuStream() override {
    lane_->tasks().close();
    if (thread_.joinable()) thread_.join();
    lane_->close();
    cache_->close();
  }

  [[nodiscard]] const std::shared_ptr<GpuLane>& lane() const { return lane_; }
  DeviceId device() const override { return device_; }

  std::shared_ptr<Allocation> allocate(std::size_t size_bytes, const char* label) override {
    std::vector<std::shared_ptr<Block>> stale;
    std::shared_ptr<Block> block = cache_->take(
        size_bytes, [&](std::shared_ptr<Block> retired) { stale.push_back(std::move(retired)); });
    for (auto& retired : stale) lane_->keep_until_passed(std::move(retired));
    return std::make_shared<GpuAllocation>(cache_, std::move(block), size_bytes, device_, label);
  }

  void enqueue(Work work) override {
    if (work.launch) {
      const auto launch = std::make_shared<decltype(work.launch)>(std::move(work.launch));
      submit([lane = lane_.get(), launch] {
        lane->release_passed();
        lane->queue().throw_any_fault();
        run_launch(lane->queue(), *launch);
        lane->retain(launch);
      });
    } else if (work.run) {
      submit([lane = lane_.get(), run = host_part_of(std::move(work))] {
        lane->queue().drain();
        lane->release_passed();
        lane->queue().throw_any_fault();
        run();
      });
    }
  }

  std::shared_ptr<Event> record() override {
    auto event = std::make_shared<GpuEvent>();
    event->lane = lane_;
    event->number = ++event_count_;
    try {
      submit([event] { event->mark = event->lane->queue().mark(); });
    } catch (...) {
      // The stream keeps its error, for whoever waits for the event.
    }
    event->position = lane_->tasks().end_position();
    return event;
  }

  void wait(const std::shared_ptr<Event>& event, const char* /*label*/) override {
    const std::shared_ptr<const GpuEvent> point = as_gpu_event(event);
    if (point->lane == lane_) return;
    submit([lane = lane_.get(), point] { lane->queue().follow(point->await_mark()); });
  }

  void synchronize(const std::shared_ptr<Event>& event) override {
    const std::shared_ptr<const GpuEvent> point = as_gpu_event(event);
    point->lane->await(point->await_mark(), point->number);
  }

 private:
  void submit(std::function<void()> task) {
    if (thread_.joinable()) {
      lane_->tasks().push(std::move(task));
    } else {
      lane_->tasks().run_now(task);
    }
  }

  DeviceId device_;
  std::shared_ptr<GpuLane> lane_;
  std::shared_ptr<BlockCache> cache_;
  std::int64_t event_count_ = 0;
  std::thread thread_;
};

void GpuAllocation::record_stream(Stream& stream) {
  // Going through an event, which costs a driver call, finds the lane behind a wrapped stream.
  const auto* own = dynamic_cast<const GpuStream*>(&stream);
  const auto lane = own != nullptr ? own->lane() : as_gpu_event(stream.record())->lane;
  if (std::ranges::find(users_, lane) == users_.end()) users_.push_back(lane);
}

class GpuDevice final : public Device {
 public:
  GpuDevice(std::shared_ptr<Gpu> gpu, DeviceId id, CpuStreams mode)
      : gpu_(std::move(gpu)), id_(id), mode_(mode) {}

  DeviceId id() const override { return id_; }

  std::unique_ptr<Stream> create_stream(std::string /*name*/) override {
    return std::make_unique<GpuStream>(gpu_, id_, mode_);
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  DeviceId id_;
  CpuStreams mode_;
};

}  // namespace

const std::byte* GpuQueue::constant(std::string_view bytes) {
  std::byte* const copy = scratch(bytes.size());
  upload(copy, bytes.data(), bytes.size());
  return copy;
}

std::shared_ptr<const std::byte[]> GpuQueue::start_download(const void* from,
                                                            std::size_t size_bytes) {
  const std::shared_ptr<std::byte[]> copy(new std::byte[size_bytes]);
  download(copy.get(), from, size_bytes);
  return copy;
}

void GpuQueue::throw_any_fault() {
  GpuFault& fault = *fault_slot().fault;
  if (const auto refuse = std::atomic_ref(fault.refuse).load(std::memory_order_acquire)) {
    refuse(fault);
    fail_assertion("the host refuses what the GPU refused", __FILE__, __LINE__);
  }
}

void Gpu::run_now(const std::function<void(GpuQueue&)>& launch) {
  const std::lock_guard lock(mutex_);
  if (!own_queue_) own_queue_ = create_queue();
  run_launch(*own_queue_, launch);
  own_queue_->drain();
}

void run_launch(GpuQueue& queue, const std::function<void(GpuQueue&)>& launch) {
  queue.make_current();
  try {
    launch(queue);
  } catch (...) {
    // The commands given so far may use what the launch has captured, which is about to go.
    queue.drain();
    queue.release_scratch();
    throw;
  }
  queue.release_scratch();
}

std::unique_ptr<Device> make_gpu_device(std::shared_ptr<Gpu> gpu, DeviceId id, CpuStreams streams) {
  return std::make_unique<GpuDevice>(std::move(gpu), id, streams);
}

}  // namespace shardsim
