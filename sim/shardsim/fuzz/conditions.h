#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/fuzz/coverage.h"

// The features and the edge conditions that coverage counts.
namespace shardsim::sim::fuzz {

/// One table in one run.
struct TableRun {
  const Scenario& scenario;
  const Verdict& verdict;
  const TableConfig& config;
  const TableSummary& summary;
  const SyntheticBags bags;
  std::vector<const RecordedLookup*> lookups;  ///< Of every step and rank.
};

using Run = const TableRun&;

struct Condition {
  std::string name;
  std::function<bool(Run)> holds;
  std::string choice;      ///< Features with the same one exclude each other.
  bool is_varied = false;  ///< It is no part of the model, so --around tries it.
};

/// At most 64 each.
[[nodiscard]] const std::vector<Condition>& feature_conditions();
[[nodiscard]] const std::vector<Condition>& edge_conditions();

[[nodiscard]] bool can_go_together(const Condition& first, const Condition& second);

}  // namespace shardsim::sim::fuzz
