// Proves that every copy has the first copy's bits: data-parallel tables and position weights at
// all times, and the replicas of a 2D model each time that they are averaged.
//
// It leaves out whether the first copy is right, and 2D replicas between averagings, which
// reference-update follows one by one.
#include <fmt/core.h>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {

void check_replica(const Site& site, const oracle::ShardModel& shard, const ShardState& state,
                   std::span<const std::int64_t> changed_rows, CheckResults& results) {
  results.count_exact(Check::ReplicaAgreement, value_count(state.values));
  const auto difference = first_difference(shard, state.values, state.complete, changed_rows);
  if (!difference) return;
  std::string message = fmt::format("rank {} {}", site.rank, difference->observation());
  if (difference->observed) {
    message += fmt::format(", but rank {} has {}", site.peer, difference->expected);
  }
  results.fail(Check::ReplicaAgreement, site, message, difference->place);
}

void check_replicated_positions(const Site& site, const std::vector<float>& first,
                                const std::vector<float>& observed, CheckResults& results) {
  results.count_exact(Check::ReplicaAgreement, count_of(first));
  const auto position = first_differing_bits(first, observed);
  if (!position) return;
  results.fail(Check::ReplicaAgreement, site,
               fmt::format("rank {} has {} as position weight {}, but rank {} has {}", site.rank,
                           observed[*position], *position, site.peer, first[*position]));
}

}  // namespace shardsim::sim::checks
