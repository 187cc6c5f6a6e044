#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/checks/registry.h"
#include "shardsim/core/config.h"
#include "shardsim/core/lookup.h"
#include "shardsim/oracle/table_model.h"
#include "shardsim/scenario/batches/batch_loader.h"

namespace shardsim::sim::checks {

/// A shard on the rank that holds it.
struct Holding {
  Rank rank = 0;
  std::int32_t table = 0;
  std::int32_t shard = 0;  ///< As observations number it.
  oracle::ShardKey key;
};

/// The model that the ranks run, and the oracle's copy of its tables.
struct ModelUnderTest {
  EmbeddingsConfig config;
  std::vector<Lookup> lookups;
  std::vector<std::int32_t> first_lookups;  ///< Of each table, and then the number of lookups.
  oracle::Replication replication;
  std::int32_t local_world_size = 1;

  /// It is another system, which shows no batches, gradients or counters of steps, and need not
  /// publish the layout of its optimizer state.
  bool is_outside = false;
  bool has_own_plan = false;  ///< The config does not say how its tables are cut or placed.
  const oracle::OwnFormula* own_formula = nullptr;
  Capabilities capabilities{true, true, true, true};
  bool has_unfused = false;  ///< The judge waits for an unfused reference, and compares with it.
  std::vector<oracle::Differences> differences;  ///< By table.

  // Empty until the layouts have passed.
  std::vector<oracle::TableModel> models;
  std::vector<std::vector<Holding>> holdings;  ///< By rank, then ascending by table and shard.

  [[nodiscard]] std::int32_t world_size() const { return replication.world_size(); }
  [[nodiscard]] std::int32_t table_count() const {
    return static_cast<std::int32_t>(config.tables.size());
  }
  [[nodiscard]] std::int32_t lookup_count() const { return first_lookups.back(); }
  [[nodiscard]] const oracle::ShardModel& shard(const Holding& holding) const {
    return models[holding.table].shard(holding.key);
  }
};

/// Without models and holdings.
[[nodiscard]] ModelUnderTest model_under_test(const Scenario& scenario);

/// What the oracle made of one step's batch.
struct ModelledStep {
  const StepInputs* inputs = nullptr;
  std::vector<oracle::TableStep> tables;

  [[nodiscard]] std::int64_t number() const { return inputs->info.step; }
  [[nodiscard]] const oracle::RoutedFeature& feature(const Lookup& lookup, Rank rank) const {
    return tables[lookup.table].features[lookup.feature_index][rank];
  }
};

}  // namespace shardsim::sim::checks
