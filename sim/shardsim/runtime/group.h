#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/comm/matching.h"
#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {

/// One member's valid side of a collective. The allocations that its regions name may be gone.
struct Contribution {
  Collective collective;
  CollectiveSummary summary;
  const std::byte* send = nullptr;
  std::byte* receive = nullptr;
};

/// Throws CollectiveMismatchError unless all who are there (not null) issued the same collective.
void require_agreement(std::string_view group, std::span<const Contribution* const> members);

/// Where the members of one communicator meet. Each member orders its collectives, so only one is
/// ever open; it completes for all at once, after the last has arrived.
class Group final : public Actor {
 public:
  Group(RunState& run, std::string name, std::vector<Rank> world_ranks);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::vector<Rank>& world_ranks() const { return world_ranks_; }

  /// The group that `caller` gets for these members. It never blocks: a member's n-th call for the
  /// same members finds the n-th group.
  [[nodiscard]] Group& subgroup(Rank caller, const std::vector<Rank>& members,
                                const std::string& name);

  void arrive(Rank member, const Contribution& contribution, StreamQueue& queue);
  void step() override;

  /// By member; null for those who are not in the open collective.
  [[nodiscard]] const std::vector<const Contribution*>& arrivals() const { return arrivals_; }
  /// Appends this group, if it has an open collective, and the like groups below it.
  void find_open(std::vector<const Group*>& open) const;
  /// Puts the open collective on the timeline as unfinished.
  void record_unfinished() const;

 private:
  struct Subgroups {
    std::vector<std::unique_ptr<Group>> groups;
    std::vector<Rank> creators;
    std::vector<std::size_t> call_counts;  ///< By member.
  };

  RunState& run_;
  std::string name_;
  std::vector<Rank> world_ranks_;
  std::vector<const Contribution*> arrivals_;
  std::vector<StreamQueue*> queues_;
  std::size_t arrival_count_ = 0;
  std::map<std::vector<Rank>, Subgroups> subgroups_;
};

/// The communicator of one member of `group`.
[[nodiscard]] std::unique_ptr<Communicator> make_simulated_communicator(Host& host, Group& group,
                                                                        Rank member);

}  // namespace shardsim::sim::runtime
