#include "shardsim/comm/mpi/failure_detection.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "shardsim/comm/matching.h"

namespace shardsim::mpi {
namespace {

std::set<Rank> with_those_they_await(const std::vector<Rank>& missing,
                                     const std::vector<PeerStatus>& statuses) {
  std::set<Rank> reached;
  for (std::vector<Rank> pending = missing; !pending.empty();) {
    const Rank rank = pending.back();
    pending.pop_back();
    if (!reached.insert(rank).second) continue;
    for (const auto& [group, wait] : statuses[rank].waits) {
      pending.insert(pending.end(), wait.missing.begin(), wait.missing.end());
    }
  }
  return reached;
}

std::string whereabouts_of(const PeerStatus& peer) {
  if (!peer.waits.empty()) {
    const PeerStatus::Wait& wait = peer.waits.begin()->second;
    return fmt::format("waiting in {} for {}", wait.collective, describe_ranks(wait.missing));
  }
  if (peer.last_collective.empty()) {
    return peer.has_finished ? "finished before any collective" : "not seen in any collective";
  }
  return (peer.has_finished ? "finished after " : "last seen in ") + peer.last_collective;
}

}  // namespace

RankLostError explain_absence(const Rendezvous& rendezvous, const std::vector<Rank>& missing,
                              const std::vector<PeerStatus>& statuses,
                              const std::string& what_happened) {
  std::vector<Rank> lost;
  std::map<std::string, std::vector<Rank>> by_whereabouts;
  for (const Rank rank : with_those_they_await(missing, statuses)) {
    if (statuses[rank].waits.empty()) lost.push_back(rank);
    by_whereabouts[whereabouts_of(statuses[rank])].push_back(rank);
  }
  std::vector<Rank> waiting;
  std::ranges::set_difference(rendezvous.world_ranks, missing, std::back_inserter(waiting));
  const std::string headline = lost.empty()
                                   ? "ranks wait for each other"
                                   : fmt::format("{} {}", describe_ranks(lost), what_happened);
  return {
      headline + "\n" + describe_waiting(waiting, rendezvous.description, missing, by_whereabouts),
      lost.empty() ? missing : lost, rendezvous.step};
}

}  // namespace shardsim::mpi
