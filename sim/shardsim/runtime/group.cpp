#include "shardsim/runtime/group.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/device/gpu.h"
#include "shardsim/kernels/gpu_sum.h"
#include "shardsim/runtime/pairwise_transfers.h"

namespace shardsim::sim::runtime {
namespace {

using Members = std::span<const Contribution* const>;

// Calls `visit(sender, sent, receiver, expected)` for each pair of which either side has segments
// for the other. Senders go in order, so each receiver's segments are walked once.
template <typename Visit>
void for_each_pair(Members members, Visit visit) {
  const auto size = static_cast<Rank>(members.size());
  const ElementType type = members[0]->collective.type;
  std::vector<SegmentCursor> expected;
  expected.reserve(members.size());
  for (const Contribution* member : members) {
    expected.emplace_back(member->collective.receive_segments, type);
  }
  const auto visit_silent_senders = [&](Rank receiver, Rank below) {
    SegmentCursor& cursor = expected[receiver];
    while (!cursor.done() && cursor.next_peer() < below) {
      const Rank sender = cursor.next_peer();
      visit(*members[sender], PeerShare{}, *members[receiver], cursor.take(sender));
    }
  };
  const auto visit_pair = [&](Rank sender, const PeerShare& sent, Rank receiver) {
    visit_silent_senders(receiver, sender);
    visit(*members[sender], sent, *members[receiver], expected[receiver].take(sender));
  };
  for (Rank sender = 0; sender < size; ++sender) {
    const Collective& collective = members[sender]->collective;
    if (collective.kind == CollectiveKind::AllToAll) {
      for (SegmentCursor cursor(collective.send_segments, type); !cursor.done();) {
        const Rank receiver = cursor.next_peer();
        visit_pair(sender, cursor.take(receiver), receiver);
      }
    } else if (collective.send.size_bytes > 0) {
      const PeerShare all{.size_bytes = collective.send.size_bytes};
      for (Rank receiver = 0; receiver < size; ++receiver) visit_pair(sender, all, receiver);
    }
  }
  for (Rank receiver = 0; receiver < size; ++receiver) visit_silent_senders(receiver, size);
}

void require_counts_to_match(std::string_view group, Members members) {
  for_each_pair(members, [&](const Contribution& sender, const PeerShare& sent,
                             const Contribution& receiver, const PeerShare& expected) {
    require_same_counts(group, sender.summary, sent.segments, receiver.summary, expected.segments,
                        receiver.collective.table_names.get());
  });
}

void exchange_segments(Members members, GpuQueue* gpu) {
  for_each_pair(members, [gpu](const Contribution& sender, const PeerShare& sent,
                               const Contribution& receiver, const PeerShare& expected) {
    copy_on(gpu, receiver.receive + expected.offset_bytes, sender.send + sent.offset_bytes,
            sent.size_bytes);
  });
}

void spread(const std::byte* from, Members members, GpuQueue* gpu) {
  for (const Contribution* member : members) {
    copy_on(gpu, member->receive, from, member->collective.receive.size_bytes);
  }
}

void reduce_in_rank_order(Members members, GpuQueue* gpu) {
  const Contribution& first = *members[0];
  const std::size_t size_bytes = first.collective.receive.size_bytes;
  copy_on(gpu, first.receive, first.send, size_bytes);
  for (const Contribution* member : members.subspan(1)) {
    add_on(gpu, first.collective.type, first.receive, member->send, size_bytes);
  }
  spread(first.receive, members, gpu);
}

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

/// Checks the members against each other, then moves the payload, in time linear in segments and
/// bytes. Given a GPU, that does the copies and the sums. Throws
/// CollectiveMismatchError.
void complete_collective(std::string_view group, Members members, GpuQueue* gpu, bool is_pairwise) {
  require_agreement(group, members);
  const Collective& first = members[0]->collective;
  if (is_segmented(first.kind)) require_counts_to_match(group, members);
  if (is_pairwise) {
    std::vector<Payload> payloads;
    for (const Contribution* own : members) {
      payloads.push_back({own->collective, own->send, own->receive,
                          static_cast<Rank>(payloads.size()), static_cast<Rank>(members.size())});
    }
    return move_pairwise(payloads, gpu);
  }
  switch (first.kind) {
    case CollectiveKind::AllToAll:
    case CollectiveKind::AllGather:
      exchange_segments(members, gpu);
      break;
    case CollectiveKind::AllReduce:
      reduce_in_rank_order(members, gpu);
      break;
    case CollectiveKind::Broadcast:
      spread(members[first.root]->send, members, gpu);
      break;
    case CollectiveKind::Barrier:
      break;
  }
  if (gpu != nullptr) gpu->drain();
}

}  // namespace

void require_agreement(std::string_view group, Members members) {
  const Contribution* first = nullptr;
  for (const Contribution* member : members) {
    if (member == nullptr) continue;
    if (first == nullptr) first = member;
    require_same_collective(group, first->summary, member->summary);
  }
}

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
  // The real transports' way costs the square of the members, so only some schedules take it.
  constexpr std::size_t kMostPairwiseMembers = 16;
  const bool is_pairwise =
      run_.options.schedule_seed % 5 == 4 && arrivals_.size() <= kMostPairwiseMembers;
  complete_collective(name_, arrivals_, queues_.front()->gpu(), is_pairwise);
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
