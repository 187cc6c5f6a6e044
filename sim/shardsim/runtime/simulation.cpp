#include "shardsim/runtime/simulation.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "shardsim/runtime/group.h"
#include "shardsim/runtime/hang.h"
#include "shardsim/runtime/host.h"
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

/// Marks the work on the timeline. A race is found as work is enqueued, before either side need
/// have run, so the work and what it waits for are put there first.
void mark_blamed_work(const Host& host, std::span<const WorkPlace> blamed) {
  Projection projection(host);
  for (const WorkPlace place : blamed) {
    // Work that throws as it is enqueued never gets into its stream.
    if (place.position > host.stream(place.lane).end_position()) continue;
    projection.span_at(place).is_blamed = true;
  }
}

// A further rank starts only while fewer actors than this can move. Ranks that never wait for each
// other then run a few at a time, and a huge world needs only the memory of those few.
constexpr std::size_t kReadyBeforeStart = 4;
constexpr std::int64_t kMovesPerHeartbeat = 64;

std::vector<Rank> all_ranks(std::int32_t size) {
  std::vector<Rank> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// Spans are recorded, and collectives numbered, in the order of the schedule.
void put_in_canonical_order(std::vector<TimelineSpan>& timeline) {
  std::ranges::stable_sort(
      timeline, {}, [](const TimelineSpan& span) { return std::pair(span.rank, span.lane); });
  std::map<std::int64_t, std::int64_t> numbers;
  for (TimelineSpan& span : timeline) {
    if (span.collective < 0) continue;
    span.collective = numbers.try_emplace(span.collective, count_of(numbers)).first->second;
  }
}

class Simulation {
 public:
  Simulation(const SimulationOptions& options, const HostFactory& make_host)
      : run_(options), world_(run_, "world", all_ranks(options.world.size)) {
    for (const Rank rank : world_.world_ranks()) hosts_.push_back(make_host(run_, world_, rank));
  }

  RuntimeReport run(const std::function<void()>& on_standstill) {
    try {
      move_until_still(on_standstill);
      if (!run_.is_ending() && run_.report.finished_ranks < count_of(hosts_)) fail_as_hung();
    } catch (...) {
      const Rank rank = run_.moving == nullptr ? 0 : run_.moving->rank();
      run_.fail(failure_of(std::current_exception(), fmt::format("rank {}", rank), rank, -1));
    }
    for (const Group* group : open_groups()) group->record_unfinished();
    const std::optional<RuntimeFailure>& failure = run_.report.failure;
    if (run_.options.record_timeline && failure && !failure->blamed.empty()) {
      mark_blamed_work(*hosts_[failure->ranks.front()], failure->blamed);
    }
    for (const auto& host : hosts_) host->end();
    put_in_canonical_order(run_.report.timeline);
    run_.report.schedule_fingerprint = run_.scheduler.fingerprint();
    return std::move(run_.report);
  }

 private:
  void move_until_still(const std::function<void()>& on_standstill) {
    Scheduler& scheduler = run_.scheduler;
    std::vector<Rank> unstarted = world_.world_ranks();
    for (std::int64_t move = 1; !run_.is_ending(); ++move) {
      if (move % kMovesPerHeartbeat == 0 && run_.options.heartbeat) run_.options.heartbeat();
      while (!unstarted.empty() && scheduler.ready_count() < kReadyBeforeStart) {
        std::swap(unstarted[scheduler.draw(count_of(unstarted))], unstarted.back());
        scheduler.make_ready(*hosts_[unstarted.back()]);
        unstarted.pop_back();
      }
      if (scheduler.ready_count() == 0 && on_standstill) on_standstill();
      if (scheduler.ready_count() == 0 || run_.is_ending()) return;
      Actor& actor = scheduler.pick();
      run_.moving = &actor;
      actor.step();
    }
  }

  std::vector<const Group*> open_groups() const {
    std::vector<const Group*> open;
    world_.find_open(open);
    return open;
  }

  void fail_as_hung() {
    const std::vector<const Group*> open = open_groups();
    for (const Group* group : open) require_agreement(group->name(), group->arrivals());
    std::vector<const Host*> hosts;
    hosts.reserve(hosts_.size());
    for (const auto& host : hosts_) hosts.push_back(host.get());
    run_.fail(explain_hang(open, hosts));
  }

  RunState run_;
  Group world_;
  std::vector<std::unique_ptr<Host>> hosts_;
};

void require_rank_in_world(const char* key, Rank rank, const World& world) {
  if (0 <= rank && rank < world.size) return;
  throw ConfigError(key, fmt::format("the fault is on rank {}, outside the world", rank),
                    fmt::format("use a rank from 0 to {}", world.size - 1));
}

void validate_options(const SimulationOptions& options) {
  const World& world = options.world;
  if (world.size < 1) {
    throw ConfigError("world_size", fmt::format("the world has {} ranks", world.size),
                      "use at least 1");
  }
  if (world.local_size < 1 || world.size % world.local_size != 0) {
    throw ConfigError("local_world_size",
                      fmt::format("{} ranks do not fill hosts of {}", world.size, world.local_size),
                      "use a divisor of the world size");
  }
  if (options.death) require_rank_in_world("death.rank", options.death->rank, world);
  if (!options.slow_rank) return;
  require_rank_in_world("slow_rank.rank", options.slow_rank->rank, world);
  if (options.slow_rank->slowdown < 1) {
    throw ConfigError("slow_rank.slowdown",
                      fmt::format("the slowdown is {}", options.slow_rank->slowdown),
                      "use at least 1");
  }
}

}  // namespace

RuntimeReport simulate_hosts(const SimulationOptions& options, const HostFactory& make_host,
                             const std::function<void()>& on_standstill) {
  validate_options(options);
  return Simulation(options, make_host).run(on_standstill);
}

}  // namespace shardsim::sim::runtime
