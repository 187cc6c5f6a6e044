#include "shardsim/runtime/blame.h"

#include <algorithm>
#include <map>
#include <vector>

#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {
namespace {

/// One rank's spans by lane. Each task has one, so a stream's n-th span is its n-th task's.
class Projection {
 public:
  explicit Projection(const Host& host) : host_(host), timeline_(host.run().report.timeline) {
    for (std::size_t index = 0; index < timeline_.size(); ++index) {
      const TimelineSpan& span = timeline_[index];
      if (span.rank == host.rank()) lanes_[span.lane].push_back(index);
    }
  }

  /// Extends the lane that far, if need be. A task waits only for those enqueued before it, so this
  /// ends.
  TimelineSpan& span_at(WorkPlace place) {
    while (count_of(lanes_[place.lane]) < place.position) add_next(host_.stream(place.lane));
    return timeline_[lanes_[place.lane][place.position - 1]];
  }

 private:
  std::int64_t end_ns_at(WorkPlace place) {
    return place.position == 0 ? 0 : span_at(place).end_ns;
  }

  void add_next(const StreamQueue& queue) {
    const std::int64_t done = count_of(lanes_[queue.lane()]);
    const Task& task = queue.tasks()[done - (queue.end_position() - count_of(queue.tasks()))];
    TimelineSpan span{.kind = task.joint ? SpanKind::Collective : SpanKind::Work,
                      .rank = queue.rank(),
                      .lane = queue.lane(),
                      .stream = queue.name(),
                      .label = task.label,
                      .step = task.step,
                      .begin_ns = std::max(end_ns_at({queue.lane(), done}), task.enqueued_ns),
                      .is_finished = false,
                      .has_begun = false};
    span.end_ns = span.begin_ns + queue.duration_ns(task);
    if (task.awaited != nullptr) {
      span.kind = SpanKind::Wait;
      span.awaited_lane = task.awaited->lane();
      span.awaited_ns = end_ns_at({span.awaited_lane, task.awaited_position});
      span.end_ns = std::max(span.begin_ns, span.awaited_ns);
    }
    lanes_[queue.lane()].push_back(timeline_.size());
    timeline_.push_back(std::move(span));
  }

  const Host& host_;
  std::vector<TimelineSpan>& timeline_;
  std::map<std::int32_t, std::vector<std::size_t>> lanes_;
};

}  // namespace

void mark_blamed_work(const Host& host, std::span<const WorkPlace> blamed) {
  Projection projection(host);
  for (const WorkPlace place : blamed) {
    // Work that throws as it is enqueued never gets into its stream.
    if (place.position > host.stream(place.lane).end_position()) continue;
    projection.span_at(place).is_blamed = true;
  }
}

}  // namespace shardsim::sim::runtime
