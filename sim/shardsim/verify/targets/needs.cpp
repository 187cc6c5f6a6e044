#include "shardsim/verify/targets/needs.h"

#include <algorithm>

#include "shardsim/core/lookup.h"
#include "shardsim/plan/table_cut.h"

namespace shardsim::sim::targets {
namespace {

bool shares_feature(const PlannedTable& table) {
  return std::ranges::any_of(lookups_of(table.all.config.tables), [&](const Lookup& lookup) {
    return lookup.output_name != lookup.feature && reads_feature(table.config, lookup.feature);
  });
}

bool gets_bad_ids(const PlannedTable& table) {
  if (table.config.managed_collision || table.config.bounds_check == BoundsCheck::Error) {
    return false;
  }
  return std::ranges::any_of(features_of(table.config), [&](const std::string& feature) {
    return !common_modulus(table.all.config, feature);
  });
}

bool has_custom_rows(const PlannedTable& table) {
  if (!table.config.row_sizes.empty() || !table.config.row_capacities.empty()) return true;
  const bool fills_hosts =
      table.is(ShardingType::TableRowWise) || table.is(ShardingType::GridShard);
  if (!fills_hosts && !table.is(ShardingType::RowWise)) return false;
  const World world = table.all.plan.world;
  const std::int32_t span = fills_hosts ? world.local_size : world.size;
  for (std::int64_t shard = 0; shard < count_of(table.plan.shards); ++shard) {
    if (table.plan.shards[shard].rank % span != shard % span) return true;
  }
  return table.plan.row_shard_count != span;
}

bool has_uneven_columns(const PlannedTable& table) {
  return std::ranges::any_of(table.plan.shards, [&](const Shard& shard) {
    return shard.columns.size() != table.plan.shards.front().columns.size();
  });
}

bool decays_weights(const PlannedTable& table) {
  const OptimizerConfig& optimizer = table.config.optimizer;
  if (optimizer.weight_decay == 0 || optimizer.type <= OptimizerType::Adagrad) return false;
  return optimizer.type != OptimizerType::RowwiseAdagrad ||
         optimizer.weight_decay_mode != WeightDecayMode::None;
}

bool has_read_only_feature(const PlannedTable& table) {
  const auto& collision = table.config.managed_collision;
  const auto is_so_named = [](const std::string& name) { return name.ends_with("_readonly"); };
  return collision && (!collision->read_only_features.empty() ||
                       std::ranges::any_of(features_of(table.config), is_so_named));
}

AdmissionFilter filter_of(const PlannedTable& table) {
  return table.has_collision(CollisionKind::Mch) ? table.config.managed_collision->filter
                                                 : AdmissionFilter::None;
}

void drop_filter(TableConfig& table) { table.managed_collision->filter = AdmissionFilter::None; }

void drop_rows(TableConfig& table) {
  table.ranks.clear();
  table.row_sizes.clear();
  table.row_capacities.clear();
}

using Table = const PlannedTable&;

constexpr TableNeed kTableNeeds[] = {
    {"mean", [](Table t) { return t.config.pooling == Pooling::Mean; },
     [](TableConfig& t) { t.pooling = Pooling::Sum; }},
    {"sequence", [](Table t) { return t.config.pooling == Pooling::None; }},
    {"weighted", [](Table t) { return t.config.weighted; }},
    {"weighted_mean",
     [](Table t) {
       return t.config.pooling == Pooling::Mean &&
              (t.config.weighted || t.config.feature_processor);
     },
     [](TableConfig& t) { t.pooling = Pooling::Sum; }},
    {"shared_tables", [](Table t) { return t.config.feature_names.size() > 1; }},
    {"shared_features", shares_feature},
    {"dense_kernel",
     [](Table t) {
       return t.config.compute_kernel == ComputeKernel::Dense && !t.is(ShardingType::DataParallel);
     },
     [](TableConfig& t) { t.compute_kernel = ComputeKernel::Fused; }},
    {"empty_shards", [](Table t) { return t.has_empty_shard(); }},
    {"custom_rows", has_custom_rows, drop_rows},
    {"uneven_columns", has_uneven_columns,
     [](TableConfig& t) {
       if (t.column_sizes.empty()) return;
       std::ranges::fill(t.column_sizes, std::ranges::min(t.column_sizes));
       t.embedding_dim = count_of(t.column_sizes) * t.column_sizes.front();
     }},
    {"bad_ids", gets_bad_ids},
    {"index_dedup", [](Table t) { return t.config.use_index_dedup; },
     [](TableConfig& t) { t.use_index_dedup = false; }},
    {"weight_decay", decays_weights, [](TableConfig& t) { t.optimizer.weight_decay = 0; }},
    {"max_gradient", [](Table t) { return t.config.optimizer.max_gradient > 0; },
     [](TableConfig& t) { t.optimizer.max_gradient = 0; }},
    {"max_norm",
     [](Table t) {
       return t.config.optimizer.type == OptimizerType::RowwiseAdagrad &&
              t.config.optimizer.max_norm > 0;
     },
     [](TableConfig& t) { t.optimizer.max_norm = 0; }},
    {"fp16_tables", [](Table t) { return t.config.data_type == Precision::Fp16; }},
    {"position_weights", [](Table t) { return t.config.feature_processor.has_value(); }},
    {"truncation",
     [](Table t) { return t.config.feature_processor && t.config.feature_processor->truncate; }},
    {"mch", [](Table t) { return t.has_collision(CollisionKind::Mch); }},
    {"mpzch", [](Table t) { return t.has_collision(CollisionKind::Mpzch); }},
    {"plain_hash", [](Table t) { return t.has_collision(CollisionKind::Hash); }},
    {"collision_any_sharding",
     [](Table t) { return t.config.managed_collision && !t.is(ShardingType::RowWise); },
     [](TableConfig& t) { place_anew(t, ShardingType::RowWise); }},
    {"mch_fallback",
     [](Table t) {
       return t.has_collision(CollisionKind::Mch) && t.config.managed_collision->mch_size > 0;
     },
     [](TableConfig& t) { t.managed_collision->mch_size = 0; }},
    {"mch_filters",
     [](Table t) {
       return filter_of(t) == AdmissionFilter::Average || filter_of(t) == AdmissionFilter::Dynamic;
     },
     drop_filter},
    {"mch_random_filter", [](Table t) { return filter_of(t) == AdmissionFilter::Probabilistic; },
     drop_filter},
    {"read_only_features", has_read_only_feature,
     [](TableConfig& t) { t.managed_collision->read_only_features.clear(); }},
};

constexpr CaseNeed kCaseNeeds[] = {
    {"hosts", [](const Scenario& s) { return world_of(s).host_count() > 1; }},
    {"shuffled_keys", [](const Scenario& s) { return s.data.shuffle_keys; }},
    {"evaluation", [](const Scenario& s) { return !s.eval_steps.empty(); }},
    {"float_arithmetic", [](const Scenario& s) { return s.arithmetic == Arithmetic::Float; }},
    {"quantized_comms",
     [](const Scenario& s) {
       return s.embeddings.qcomms.forward_precision != Precision::Fp32 ||
              s.embeddings.qcomms.backward_precision != Precision::Fp32;
     }},
};

constexpr CaseNeed kNeedsBeyondProtocol[] = {
    {"pipelines", [](const Scenario& s) { return s.pipeline != PipelineType::None; }},
    {"2D parallel",
     [](const Scenario& s) {
       const std::int32_t group_size = s.embeddings.replication.sharding_group_size;
       return group_size > 0 && group_size != s.world_size;
     }},
    {"pools", [](const Scenario& s) { return !s.pools.empty(); }},
    {"checkpoints", [](const Scenario& s) { return s.checkpoint.has_value(); }},
    {"[faults]",
     [](const Scenario& s) { return s.faults.slow_rank >= 0 || s.faults.dead_rank >= 0; }},
};

using Batch = const JaggedBatch&;

constexpr StepNeed kStepNeeds[] = {
    {"empty_batches", [](Batch batch, Batch) { return batch.stride == 0; }},
    {"uneven_batches", [](Batch batch, Batch first) { return batch.stride != first.stride; }},
    {"variable_batch",
     [](Batch batch, Batch) {
       return std::ranges::any_of(batch.inverse_indices,
                                  [](const auto& inverse) { return !inverse.empty(); });
     }},
};

}  // namespace

std::span<const TableNeed> table_needs() { return kTableNeeds; }
std::span<const CaseNeed> case_needs() { return kCaseNeeds; }
std::span<const StepNeed> step_needs() { return kStepNeeds; }
std::span<const CaseNeed> needs_beyond_protocol() { return kNeedsBeyondProtocol; }

bool has_need(const StepInputs& step, const StepNeed& need) {
  return std::ranges::any_of(step.ranks, [&](const RankInputs& batch) {
    return need.holds(batch.features, step.ranks.front().features);
  });
}

bool reads_feature(const TableConfig& table, const std::string& feature) {
  if (table.feature_names.empty()) return table.name == feature;
  return std::ranges::count(table.feature_names, feature) > 0;
}

void place_anew(TableConfig& table, ShardingType type) {
  drop_rows(table);
  table.column_sizes.clear();
  table.sharding_types.clear();
  table.sharding_type = type;
  table.min_partition = planning::splits_columns(type) ? 4 : 0;
}

}  // namespace shardsim::sim::targets
