#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/device/block_cache.h"
#include "shardsim/device/device.h"
#include "shardsim/runtime/happens_before.h"
#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {

struct SimulatedEvent final : Event {
  std::shared_ptr<StreamQueue> queue;
  std::int64_t position = 0;
  VectorClock clock;
};

/// Throws InvariantError unless `event` is of one of `host`'s streams.
[[nodiscard]] const SimulatedEvent& event_of(const Host* host, const std::shared_ptr<Event>& event);

/// What one stream allocates from.
struct SimulatedHeap {
  // A thousand ranks share this process, so each keeps little more than it has needed at once.
  explicit SimulatedHeap(Gpu* gpu)
      : cache(std::make_shared<BlockCache>(BlockCache::Limit{.allowance_bytes = 64U << 10U},
                                           gpu != nullptr ? gpu->memory() : nullptr)) {}

  std::shared_ptr<BlockCache> cache;
  /// For each stream, its latest access to freed memory that `record_stream` did not protect.
  std::vector<Access> freed_accesses;
};

/// Which freed block an allocator hands out depends on sizes and on timing. So every allocation is
/// judged as if it had got the memory of all that its stream freed before.
class SimulatedAllocation final : public Allocation {
 public:
  SimulatedAllocation(std::shared_ptr<StreamQueue> queue, std::shared_ptr<SimulatedHeap> heap,
                      std::shared_ptr<Lease> lease, DeviceId device, const char* label);
  ~SimulatedAllocation() override;

  [[nodiscard]] std::pmr::memory_resource* gpu_memory() const override {
    return lease_->block->gpu_memory();
  }
  void record_stream(Stream& stream) override;

  [[nodiscard]] const StreamQueue& owner() const { return *queue_; }
  [[nodiscard]] const std::shared_ptr<Lease>& lease() const { return lease_; }
  /// Notes an access by work that runs after `clock`, and returns the race that it makes, if any.
  [[nodiscard]] std::optional<RuntimeFailure> note(const Access& access, const VectorClock& clock);

 private:
  [[nodiscard]] RuntimeFailure race(const Access& access, const Access& earlier,
                                    const std::string& cause) const;

  std::shared_ptr<StreamQueue> queue_;
  std::shared_ptr<SimulatedHeap> heap_;
  std::shared_ptr<Lease> lease_;
  std::vector<Access> inherited_;
  AccessHistory history_;
  std::vector<std::shared_ptr<StreamQueue>> recorded_;
};

}  // namespace shardsim::sim::runtime
