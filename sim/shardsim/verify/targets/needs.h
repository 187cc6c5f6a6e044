#pragma once

#include <span>
#include <string>
#include <string_view>

#include "shardsim/verify/targets/support.h"

// The features that a target can declare, and when a case needs each.
namespace shardsim::sim::targets {

/// A feature that a scenario's keys can call for, and the edit that does without it, if one does.
struct TableNeed {
  std::string_view feature;
  bool (*holds)(const PlannedTable&);
  void (*drop)(TableConfig&) = nullptr;
};

struct CaseNeed {
  std::string_view feature;
  bool (*holds)(const Scenario&);
};

struct StepNeed {
  std::string_view feature;
  bool (*holds)(const JaggedBatch& batch, const JaggedBatch& first_batch);
};

[[nodiscard]] std::span<const TableNeed> table_needs();
[[nodiscard]] std::span<const CaseNeed> case_needs();
[[nodiscard]] std::span<const StepNeed> step_needs();
/// What no target can declare, as the protocol does not carry it.
[[nodiscard]] std::span<const CaseNeed> needs_beyond_protocol();

/// Whether the batch of any rank has it.
[[nodiscard]] bool has_need(const StepInputs& step, const StepNeed& need);

[[nodiscard]] bool reads_feature(const TableConfig& table, const std::string& feature);

/// Gives the table this type, and leaves its shards to the planner.
void place_anew(TableConfig& table, ShardingType type);

}  // namespace shardsim::sim::targets
