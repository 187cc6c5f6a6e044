#include "shardsim/runtime/simulated_device.h"

#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/core/names.h"
#include "shardsim/device/block_cache.h"
#include "shardsim/device/device.h"
#include "shardsim/runtime/happens_before.h"
#include "shardsim/runtime/simt/machine.h"
#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {
namespace {

struct SimulatedEvent final : Event {
  std::shared_ptr<StreamQueue> queue;
  std::int64_t position = 0;
  VectorClock clock;
};

/// What one stream allocates from.
struct SimulatedHeap {
  // A thousand ranks share this process, so each keeps little more than it has needed at once.
  explicit SimulatedHeap(const std::shared_ptr<Gpu>& gpu)
      : cache(std::make_shared<BlockCache>(BlockCache::Limit{.allowance_bytes = 64U << 10U}, gpu)) {
  }

  std::shared_ptr<BlockCache> cache;
  /// For each stream, its latest access to freed memory that `record_stream` did not protect.
  std::vector<Access> freed_accesses;
};

const char* verb_of(const Access& access) { return access.is_write ? "writes" : "reads"; }

void keep_latest(std::vector<Access>& accesses, const Access& access) {
  const auto known = std::ranges::find(accesses, access.work.lane,
                                       [](const Access& other) { return other.work.lane; });
  if (known == accesses.end()) {
    accesses.push_back(access);
  } else if (known->work.position < access.work.position) {
    *known = access;
  }
}

/// Throws InvariantError unless `event` is of one of `host`'s streams.
const SimulatedEvent& event_of(const Host* host, const std::shared_ptr<Event>& event) {
  const auto* simulated = dynamic_cast<const SimulatedEvent*>(event.get());
  if (simulated == nullptr || simulated->queue->host() != host) {
    throw InvariantError("a simulated rank can use only its own streams and their events");
  }
  return *simulated;
}

/// Which freed block an allocator hands out depends on sizes and on timing. So every allocation is
/// judged as if it had got the memory of all that its stream freed before.
class SimulatedAllocation final : public Allocation {
 public:
  SimulatedAllocation(std::shared_ptr<StreamQueue> queue, std::shared_ptr<SimulatedHeap> heap,
                      std::shared_ptr<Lease> lease, DeviceId device, const char* label)
      : Allocation(lease->block->data(), lease->size_bytes, device, label),
        queue_(std::move(queue)),
        heap_(std::move(heap)),
        lease_(std::move(lease)),
        inherited_(heap_->freed_accesses) {
    if (lease_->block->gpu()) simt::guard_block(data(), label, require_declared);
  }

  ~SimulatedAllocation() override {
    history_.for_each_latest([&](const Access& access) {
      const auto is_user = [&](const auto& queue) { return queue->lane() == access.work.lane; };
      if (std::ranges::none_of(recorded_, is_user)) keep_latest(heap_->freed_accesses, access);
    });
    if (recorded_.empty()) {
      heap_->cache->give_back(lease_->block);
      return;
    }
    const auto hold = give_back_later(heap_->cache, lease_->block);
    for (const auto& queue : recorded_) queue->keep_until_passed(hold);
  }

  [[nodiscard]] std::shared_ptr<Gpu> gpu() const override { return lease_->block->gpu(); }

  void record_stream(Stream& stream) override {
    const std::shared_ptr<Event> event = stream.record();
    const auto& user = event_of(queue_->host(), event).queue;
    if (user != queue_ && std::ranges::find(recorded_, user) == recorded_.end()) {
      recorded_.push_back(user);
    }
  }

  void note_use(bool writes) const override { require_declared(data(), label(), writes); }

  [[nodiscard]] const StreamQueue& owner() const { return *queue_; }
  [[nodiscard]] const std::shared_ptr<Lease>& lease() const { return lease_; }

  /// Notes an access by work that runs after `clock`, and returns the race that it makes, if any.
  [[nodiscard]] std::optional<RuntimeFailure> note(const Access& access, const VectorClock& clock) {
    Host& host = *queue_->host();
    if (const Access* earlier = history_.find_conflict(access, clock)) {
      return race(access, *earlier,
                  fmt::format("at bytes {} to {}, which {} {}, and nothing orders the two",
                              std::max(access.begin_byte, earlier->begin_byte),
                              std::min(access.end_byte, earlier->end_byte),
                              host.describe(earlier->work), verb_of(*earlier)));
    }
    for (const Access& earlier : inherited_) {
      if (earlier.work.precedes(clock)) continue;
      const char* missing = earlier.work.lane == queue_->lane()
                                ? "no wait for that stream came in between"
                                : "record_stream was not called for that stream";
      return race(
          access, earlier,
          fmt::format(R"(in memory that may be that of the freed "{}", which {} still {}: {})",
                      earlier.buffer, host.describe(earlier.work), verb_of(earlier), missing));
    }
    history_.add(access, host.clock());
    return std::nullopt;
  }

 private:
  [[nodiscard]] RuntimeFailure race(const Access& access, const Access& earlier,
                                    const std::string& cause) const {
    const Host& host = *queue_->host();
    const std::int64_t step = access.work.step >= 0 ? access.work.step : earlier.work.step;
    return {.kind = FailureKind::Race,
            .message = fmt::format(R"(rank {}: {} {} "{}" {})", host.rank(),
                                   host.describe(access.work), verb_of(access), label(), cause),
            .ranks = {host.rank()},
            .step = step >= 0 ? step : host.latest_step,
            .blamed = {{earlier.work.lane, earlier.work.position},
                       {access.work.lane, access.work.position}}};
  }

  std::shared_ptr<StreamQueue> queue_;
  std::shared_ptr<SimulatedHeap> heap_;
  std::shared_ptr<Lease> lease_;
  std::vector<Access> inherited_;
  AccessHistory history_;
  std::vector<std::shared_ptr<StreamQueue>> recorded_;
};

class SimulatedStream final : public Stream {
 public:
  SimulatedStream(std::shared_ptr<StreamQueue> queue, DeviceId device)
      : queue_(std::move(queue)),
        device_(device),
        heap_(std::make_shared<SimulatedHeap>(queue_->host()->run().options.gpu)) {
    // Among this many ranks, what one has freed is better left for the next.
    constexpr std::int32_t kMostCachingRanks = 64;
    const SimulationOptions& options = queue_->host()->run().options;
    if (!options.gpu && options.world.size > kMostCachingRanks) heap_->cache->close();
  }

  // Only a host that cannot block throws here, and leaving a stream busy is a bug in that host.
  // NOLINTNEXTLINE(bugprone-exception-escape)
  ~SimulatedStream() override {
    Host* const host = queue_->host();
    if (host != nullptr && host->is_moving()) {
      host->await(*queue_, queue_->end_position());
      host->clock().join(clock_);
    }
    heap_->cache->close();
  }

  DeviceId device() const override { return device_; }

  std::shared_ptr<Allocation> allocate(std::size_t size_bytes, const char* label) override {
    auto lease = std::make_shared<Lease>();
    lease->size_bytes = size_bytes;
    lease->label = label;
    // The emulator checks a GPU's accesses, and a guard could add a quarter to a large block.
    constexpr std::size_t kMostGuardedBytes = 64U << 10U;
    if (queue_->gpu() == nullptr && size_bytes < kMostGuardedBytes) lease->guard_bytes = 16;
    lease->block = heap_->cache->take(
        size_bytes + lease->guard_bytes,
        [this](std::shared_ptr<Block> stale) { queue_->keep_until_passed(std::move(stale)); });
    return std::make_shared<SimulatedAllocation>(queue_, heap_, std::move(lease), device_, label);
  }

  void enqueue(Work work) override {
    Host& host = live_host();
    if (!host.begin_operation()) return;
    if (work.step >= 0) host.latest_step = work.step;
    const WorkStamp stamp{queue_->lane(), queue_->end_position() + 1, work.label, work.step};
    clock_.join(host.clock());
    clock_.advance(stamp.lane, stamp.position);

    Task task{.label = work.label, .step = work.step};
    task.leases.reserve(work.reads.size() + work.writes.size());
    for (const Region& region : work.reads) check_operand(work, stamp, region, false, task);
    task.read_count = task.leases.size();
    for (const Region& region : work.writes) check_operand(work, stamp, region, true, task);
    if (const auto* transport = work.run.target<JointWorkTransport>()) {
      task.joint = transport->work;
      task.joint->enqueued(stamp, clock_);
    } else if (work.launch && queue_->gpu() != nullptr) {
      task.launch = std::move(work.launch);
    } else {
      task.run = host_part_of(std::move(work));
    }
    queue_->push(std::move(task));
    host.leave_if_ending();
  }

  std::shared_ptr<Event> record() override {
    auto event = std::make_shared<SimulatedEvent>();
    event->queue = queue_;
    event->position = queue_->end_position();
    event->clock = clock_;
    return event;
  }

  void wait(const std::shared_ptr<Event>& event, const char* label) override {
    const Host& host = live_host();
    const SimulatedEvent& point = event_of(&host, event);
    const std::vector<std::string>& dropped = host.run().options.dropped_waits;
    const bool is_dropped = std::ranges::find(dropped, label) != dropped.end();
    if (is_dropped) host.run().report.dropped_a_wait = true;
    if (is_dropped || point.queue == queue_) return;
    clock_.join(point.clock);
    queue_->push(
        {.label = label, .awaited = point.queue.get(), .awaited_position = point.position});
  }

  void synchronize(const std::shared_ptr<Event>& event) override {
    Host& host = live_host();
    const SimulatedEvent& point = event_of(&host, event);
    if (!host.begin_operation()) return;
    host.await(*point.queue, point.position);
    host.clock().join(point.clock);
    host.leave_if_ending();
  }

 private:
  Host& live_host() const {
    if (queue_->host() == nullptr) {
      throw InvariantError("a simulated stream was used after its simulation had ended");
    }
    return *queue_->host();
  }

  void check_operand(const Work& work, const WorkStamp& stamp, const Region& region, bool is_write,
                     Task& task) {
    if (region.allocation == nullptr) return;
    RunState& run = queue_->host()->run();
    auto* const memory = dynamic_cast<SimulatedAllocation*>(region.allocation);
    if (memory != nullptr && memory->owner().host() != queue_->host()) {
      return misplace(stamp, region, fmt::format("belongs to rank {}", memory->owner().rank()));
    }
    if (!work.is_transfer) {
      const DeviceId home = region.allocation->device();
      if (home != device_) return misplace(stamp, region, "is on " + to_string(home));
      ++run.report.placed_operands;
    }
    task.size_bytes += region.size_bytes;
    if (memory == nullptr || region.size_bytes == 0) return;

    const Access access{stamp, memory->label(), region.offset_bytes,
                        region.offset_bytes + region.size_bytes, is_write};
    if (access.end_byte > memory->size_bytes()) return overrun(access, memory->size_bytes());
    if (auto race = memory->note(access, clock_)) return run.fail(std::move(*race));
    ++run.report.ordered_accesses;
    if (&memory->owner() != queue_.get() || run.options.gpu) run.report.could_race = true;
    task.leases.push_back(memory->lease());
  }

  void misplace(const WorkStamp& stamp, const Region& region, const std::string& whereabouts) {
    const Host& host = *queue_->host();
    host.run().fail({.kind = FailureKind::Misplacement,
                     .message = fmt::format(R"(rank {}: {} runs on {}, but its operand "{}" {})",
                                            host.rank(), host.describe(stamp), to_string(device_),
                                            region.allocation->label(), whereabouts),
                     .ranks = {host.rank()},
                     .step = host.latest_step,
                     .blamed = {{stamp.lane, stamp.position}}});
  }

  void overrun(const Access& access, std::size_t size_bytes) {
    const Host& host = *queue_->host();
    const ShapeError error(fmt::format(R"({} uses bytes {} to {} of "{}", which has {})",
                                       host.describe(access.work), access.begin_byte,
                                       access.end_byte, access.buffer, size_bytes));
    RuntimeFailure failure =
        failure_of(std::make_exception_ptr(error), fmt::format("rank {}", host.rank()), host.rank(),
                   host.latest_step);
    failure.blamed = {{access.work.lane, access.work.position}};
    host.run().fail(std::move(failure));
  }

  std::shared_ptr<StreamQueue> queue_;
  DeviceId device_;
  std::shared_ptr<SimulatedHeap> heap_;
  VectorClock clock_;  ///< What precedes the next work.
};

}  // namespace

std::unique_ptr<Stream> SimulatedDevice::create_stream(std::string name) {
  return std::make_unique<SimulatedStream>(host_.add_stream(std::move(name)), id_);
}

}  // namespace shardsim::sim::runtime
