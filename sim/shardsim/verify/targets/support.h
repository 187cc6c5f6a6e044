#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/plan/plan.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/scenario.h"

// The features that a target can declare, and when a case needs each.
namespace shardsim::sim::targets {

/// What a target says that it can run.
struct Support {
  std::vector<ShardingType> sharding_types;
  std::vector<OptimizerType> optimizers = {OptimizerType::Sgd};
  std::set<std::string, std::less<>> features;
  std::int64_t max_world_size = INT64_MAX;
  std::int64_t max_table_elements = INT64_MAX;
  std::int64_t column_multiple = 1;
};

/// A scenario that has passed preflight, with the config that runs and its plan.
struct PlannedCase {
  explicit PlannedCase(const Scenario& given);

  const Scenario& scenario;
  EmbeddingsConfig config;
  ShardingPlan plan;
};

/// One of its tables.
struct PlannedTable {
  PlannedTable(const PlannedCase& whole, std::size_t index)
      : PlannedTable(whole, index, whole.plan.tables[index]) {}
  /// Under another plan than the case's.
  PlannedTable(const PlannedCase& whole, std::size_t index, const TablePlan& other)
      : all(whole), config(whole.config.tables[index]), plan(other) {}

  [[nodiscard]] bool is(ShardingType type) const { return plan.sharding_type == type; }
  [[nodiscard]] bool has_collision(CollisionKind kind) const {
    return config.managed_collision && config.managed_collision->kind == kind;
  }
  [[nodiscard]] bool has_empty_shard() const;
  /// Whether the width of some shard is no multiple of `multiple`.
  [[nodiscard]] bool has_stray_width(std::int64_t multiple) const;

  const PlannedCase& all;
  const TableConfig& config;
  const TablePlan& plan;
};

/// The rows of the tables that read a feature, if all of them take its ids modulo that number.
[[nodiscard]] std::optional<std::int64_t> common_modulus(const EmbeddingsConfig& config,
                                                         const std::string& feature);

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

/// Every name that `Support::features` can have.
[[nodiscard]] std::vector<std::string_view> feature_names();

/// The features that the case needs. Those of its batches are judged by literal batches, or else by
/// the first step, if it has one.
[[nodiscard]] std::vector<std::string_view> needs_of(const PlannedCase& planned,
                                                     const StepInputs* first_step);

/// What the target lacks for the case, or for one of its steps, as a sentence.
[[nodiscard]] std::optional<std::string> unmet_need(const Support& support,
                                                    const PlannedCase& planned);
[[nodiscard]] std::optional<std::string> unmet_need(const Support& support, const StepInputs& step);

}  // namespace shardsim::sim::targets
