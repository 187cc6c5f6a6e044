#include "shardsim/runtime/simulated_memory.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace shardsim::sim::runtime {
namespace {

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

}  // namespace

const SimulatedEvent& event_of(const Host* host, const std::shared_ptr<Event>& event) {
  const auto* simulated = dynamic_cast<const SimulatedEvent*>(event.get());
  if (simulated == nullptr || simulated->queue->host() != host) {
    throw InvariantError("a simulated rank can use only its own streams and their events");
  }
  return *simulated;
}

SimulatedAllocation::SimulatedAllocation(std::shared_ptr<StreamQueue> queue,
                                         std::shared_ptr<SimulatedHeap> heap,
                                         std::shared_ptr<Lease> lease, DeviceId device,
                                         const char* label)
    : Allocation(lease->block->data(), lease->size_bytes, device, label),
      queue_(std::move(queue)),
      heap_(std::move(heap)),
      lease_(std::move(lease)),
      inherited_(heap_->freed_accesses) {}

SimulatedAllocation::~SimulatedAllocation() {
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

void SimulatedAllocation::record_stream(Stream& stream) {
  const std::shared_ptr<Event> event = stream.record();
  const auto& user = event_of(queue_->host(), event).queue;
  if (user != queue_ && std::ranges::find(recorded_, user) == recorded_.end()) {
    recorded_.push_back(user);
  }
}

std::optional<RuntimeFailure> SimulatedAllocation::note(const Access& access,
                                                        const VectorClock& clock) {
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

RuntimeFailure SimulatedAllocation::race(const Access& access, const Access& earlier,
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

}  // namespace shardsim::sim::runtime
