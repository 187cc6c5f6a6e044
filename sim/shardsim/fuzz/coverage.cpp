#include "shardsim/fuzz/coverage.h"

#include <algorithm>

#include "shardsim/fuzz/conditions.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim::fuzz {
namespace {

bool has_bit(std::uint64_t bits, std::size_t position) { return (bits >> position & 1U) != 0; }

std::uint64_t those_that_hold(const std::vector<Condition>& conditions, const TableRun& run) {
  SHARDSIM_ASSERT(conditions.size() <= 64);
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < conditions.size(); ++i) {
    if (conditions[i].holds(run)) bits |= std::uint64_t{1} << i;
  }
  return bits;
}

std::vector<const RecordedLookup*> lookups_in(const Record& record, const std::string& table) {
  std::vector<const RecordedLookup*> found;
  for (const RecordedStep& step : record.steps) {
    for (const std::vector<RecordedLookup>& lookups : step.ranks) {
      for (const RecordedLookup& lookup : lookups) {
        if (lookup.table == table) found.push_back(&lookup);
      }
    }
  }
  return found;
}

}  // namespace

Reach reach_of(const Scenario& scenario, const Verdict& verdict, const Record& record) {
  Reach reach;
  for (std::size_t i = 0; i < verdict.checks.size(); ++i) {
    if (verdict.checks[i].status != CheckStatus::Skipped) reach.checks |= std::uint64_t{1} << i;
  }
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const auto summary = std::ranges::find(verdict.tables, tables[i].name, &TableSummary::name);
    if (summary == verdict.tables.end()) continue;
    const TableRun run{scenario,
                       verdict,
                       tables[i],
                       *summary,
                       synthetic_bags_of(scenario, i),
                       lookups_in(record, tables[i].name)};
    reach.edges |= those_that_hold(edge_conditions(), run);
    if (summary->activity.ids > 0) {
      reach.features.push_back(those_that_hold(feature_conditions(), run));
    }
  }
  return reach;
}

void Coverage::add(const Reach& reach) {
  for (std::size_t i = 0; i < partners_.size(); ++i) {
    bool is_used = false;
    for (const std::uint64_t features : reach.features) {
      if (!has_bit(features, i)) continue;
      partners_[i] |= features;
      is_used = true;
    }
    if (is_used) ++feature_cases_[i];
    if (has_bit(reach.edges, i)) ++edge_cases_[i];
    if (has_bit(reach.checks, i)) ++check_cases_[i];
  }
}

CoverageSummary Coverage::summary(bool model_is_fixed) const {
  const std::vector<Condition>& features = feature_conditions();
  const auto is_in_reach = [&](std::size_t i) {
    return !model_is_fixed || features[i].is_varied || feature_cases_[i] > 0;
  };
  CoverageSummary summary;
  for (std::size_t i = 0; i < features.size(); ++i) {
    if (!is_in_reach(i)) continue;
    summary.features.push_back({features[i].name, feature_cases_[i]});
    for (std::size_t j = i + 1; j < features.size(); ++j) {
      const bool is_open = !model_is_fixed || features[i].is_varied || features[j].is_varied;
      if (has_bit(partners_[i], j)) {
        ++summary.reached_pair_count;
      } else if (is_open && is_in_reach(j) && can_go_together(features[i], features[j])) {
        summary.missed_pairs.push_back({features[i].name, features[j].name});
      }
    }
  }
  for (std::size_t i = 0; i < edge_conditions().size(); ++i) {
    summary.edges.push_back({edge_conditions()[i].name, edge_cases_[i]});
  }
  for (std::size_t i = 0; i < kCheckNames.size(); ++i) {
    summary.checks.push_back({std::string(kCheckNames[i]), check_cases_[i]});
  }
  return summary;
}

}  // namespace shardsim::sim::fuzz
