#include "shardsim/runtime/group.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace shardsim::sim::runtime {
namespace {

/// One member's place in its group, which its work keeps after the communicator has gone.
struct Membership {
  Host& host;
  Group& group;
  Rank member;
  WorkStamp last_collective;
};

class CollectiveWork final : public JointWork {
 public:
  CollectiveWork(std::shared_ptr<Membership> membership, Collective collective)
      : membership_(std::move(membership)) {
    contribution_.summary =
        summarize(collective, membership_->member, membership_->group.world_ranks());
    contribution_.send = data_of(collective.send);
    contribution_.receive = data_of(collective.receive);
    contribution_.collective = std::move(collective);
  }

  void enqueued(const WorkStamp& stamp, const VectorClock& clock) override {
    Host& host = membership_->host;
    const Group& group = membership_->group;
    host.last_collective = {contribution_.summary.kind, stamp.label, stamp.step, &group.name()};
    const WorkStamp earlier = std::exchange(membership_->last_collective, stamp);
    if (earlier.precedes(clock)) return;
    host.run().fail({.kind = FailureKind::Race,
                     .message = fmt::format(
                         R"(rank {}: nothing orders the collectives {} and {}, which share )"
                         R"(group "{}", so ranks may run them in different orders)",
                         host.rank(), host.describe(earlier), host.describe(stamp), group.name()),
                     .ranks = {host.rank()},
                     .step = host.latest_step,
                     .blamed = {{earlier.lane, earlier.position}, {stamp.lane, stamp.position}}});
  }

  void arrive(StreamQueue& queue) override {
    membership_->group.arrive(membership_->member, contribution_, queue);
  }

 private:
  std::shared_ptr<Membership> membership_;
  Contribution contribution_;
};

class SimulatedCommunicator final : public Communicator {
 public:
  explicit SimulatedCommunicator(const Membership& membership)
      : membership_(std::make_shared<Membership>(membership)) {}

  Rank rank() const override { return membership_->member; }
  std::int32_t size() const override {
    return static_cast<std::int32_t>(membership_->group.world_ranks().size());
  }

  void enqueue(Stream& stream, Collective collective) override {
    validate_collective(collective, rank(), size());
    Work work = work_of(collective, rank());
    work.run =
        JointWorkTransport{std::make_shared<CollectiveWork>(membership_, std::move(collective))};
    stream.enqueue(std::move(work));
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    Group& group = membership_->group.subgroup(rank(), members, name);
    const auto member = std::ranges::lower_bound(members, rank()) - members.begin();
    return make_simulated_communicator(membership_->host, group, static_cast<Rank>(member));
  }

 private:
  std::shared_ptr<Membership> membership_;
};

}  // namespace

Group::Group(RunState& run, std::string name, std::vector<Rank> world_ranks)
    : Actor(world_ranks.front(), kGroupLane),
      run_(run),
      name_(std::move(name)),
      world_ranks_(std::move(world_ranks)),
      arrivals_(world_ranks_.size()),
      queues_(world_ranks_.size()) {}

Group& Group::subgroup(Rank caller, const std::vector<Rank>& members, const std::string& name) {
  std::vector<Rank> ranks = subgroup_world_ranks(world_ranks_, members, caller);
  Subgroups& known = subgroups_[members];
  known.call_counts.resize(members.size());
  const std::size_t call =
      known.call_counts[std::ranges::lower_bound(members, caller) - members.begin()]++;
  if (call == known.groups.size()) {
    known.groups.push_back(std::make_unique<Group>(run_, name, std::move(ranks)));
    known.creators.push_back(world_ranks_[caller]);
  }
  Group& group = *known.groups[call];
  require_same_group_name(known.creators[call], group.name(), world_ranks_[caller], name);
  return group;
}

void Group::arrive(Rank member, const Contribution& contribution, StreamQueue& queue) {
  SHARDSIM_ASSERT(arrivals_[member] == nullptr);
  arrivals_[member] = &contribution;
  queues_[member] = &queue;
  if (++arrival_count_ == arrivals_.size()) run_.scheduler.make_ready(*this);
}

void Group::step() {
  complete_collective(name_, arrivals_, queues_.front()->gpu());
  std::int64_t end_ns = 0;
  for (std::size_t member = 0; member < arrivals_.size(); ++member) {
    const Collective& collective = arrivals_[member]->collective;
    const auto size_bytes = static_cast<std::int64_t>(
        std::max(collective.send.size_bytes, collective.receive.size_bytes));
    run_.report.moved_bytes += static_cast<std::int64_t>(collective.receive.size_bytes);
    end_ns = std::max(end_ns, queues_[member]->begin_ns() + collective_ns(size_bytes));
  }
  arrival_count_ = 0;
  run_.report.matched_collectives += count_of(arrivals_);
  TimelineSpan span{
      .kind = SpanKind::Collective, .end_ns = end_ns, .collective = run_.collective_count++};
  for (std::size_t member = 0; member < arrivals_.size(); ++member) {
    const Collective& collective = std::exchange(arrivals_[member], nullptr)->collective;
    span.sent_bytes = static_cast<std::int64_t>(collective.send.size_bytes);
    span.received_bytes = static_cast<std::int64_t>(collective.receive.size_bytes);
    queues_[member]->pass(span);
  }
}

void Group::find_open(std::vector<const Group*>& open) const {
  if (arrival_count_ > 0) open.push_back(this);
  for (const auto& [members, known] : subgroups_) {
    for (const auto& group : known.groups) group->find_open(open);
  }
}

void Group::record_unfinished() const {
  const std::int64_t collective = run_.collective_count++;
  std::vector<Rank> absent;
  for (std::size_t member = 0; member < arrivals_.size(); ++member) {
    if (arrivals_[member] == nullptr) absent.push_back(world_ranks_[member]);
  }
  for (std::size_t member = 0; member < arrivals_.size(); ++member) {
    if (arrivals_[member] == nullptr) continue;
    queues_[member]->record_span({.kind = SpanKind::Collective,
                                  .end_ns = queues_[member]->begin_ns() + collective_ns(0),
                                  .collective = collective,
                                  .is_finished = false,
                                  .absent = std::exchange(absent, {})});
  }
}

std::unique_ptr<Communicator> make_simulated_communicator(Host& host, Group& group, Rank member) {
  return std::make_unique<SimulatedCommunicator>(Membership{host, group, member, {}});
}

}  // namespace shardsim::sim::runtime
