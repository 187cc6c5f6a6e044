// Proves that an evaluation step leaves every weight, optimizer state, position weight, resident id
// and step counter as it was. They are compared with the oracle's, which evaluation does not
// touch. A difference that another check would report after a training step is reported here.
//
// It leaves out MCH's history, which is not reported: ids that leak into it show at the next round.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {

void report_evaluation_write(const Site& site, std::string_view change, CheckResults& results) {
  results.fail(Check::ReadOnly, site,
               fmt::format("evaluation must change nothing, but rank {} {}", site.rank, change));
}

std::optional<RowDifference> check_rows_unchanged(const Site& site, const oracle::ShardModel& shard,
                                                  const ShardState& state, bool is_first_copy,
                                                  CheckResults& results) {
  if (is_first_copy) results.count_exact(Check::ReadOnly, value_count(state.values));
  auto difference = first_difference(shard, state.values, state.complete, {});
  if (difference) {
    report_evaluation_write(
        site, fmt::format("{} instead of {}", difference->observation(), difference->expected),
        results);
  }
  return difference;
}

// Every optimizer but SGD has a state that an update changes, and so has a remapper.
bool hides_updates(const ModelUnderTest& tested, const CheckResults& results) {
  const bool moved_nothing = results.compared(Check::ReferenceUpdate) > 0 &&
                             !results.has_seen_event(Check::ReferenceUpdate);
  return std::ranges::all_of(tested.config.tables, [&](const TableConfig& table) {
    return table.optimizer.type == OptimizerType::Sgd && !table.managed_collision &&
           !table.feature_processor && (moved_nothing || table.optimizer.learning_rate == 0);
  });
}

}  // namespace shardsim::sim::checks
