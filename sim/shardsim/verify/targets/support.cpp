#include "shardsim/verify/targets/support.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/lookup.h"
#include "shardsim/core/traits.h"
#include "shardsim/plan/planner.h"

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
  if (!splits_rows(table.plan.sharding_type)) return false;
  const bool fills_hosts = splits_rows_within_host(table.plan.sharding_type);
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
    {"weight_decay", [](Table t) { return decays_weights(t.config.optimizer); },
     [](TableConfig& t) { t.optimizer.weight_decay = 0; }},
    {"max_gradient", [](Table t) { return t.config.optimizer.max_gradient > 0; },
     [](TableConfig& t) { t.optimizer.max_gradient = 0; }},
    {"max_norm",
     [](Table t) {
       return traits_of(t.config.optimizer.type).uses.max_norm && t.config.optimizer.max_norm > 0;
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
    {"[collection]", [](const Scenario& s) { return s.collection.has_value(); }},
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

std::optional<std::string> unmet_table_need(const Support& support, const PlannedTable& table) {
  if (std::ranges::count(support.sharding_types, table.plan.sharding_type) == 0) {
    return std::string(name_of(table.plan.sharding_type));
  }
  if (std::ranges::count(support.optimizers, table.config.optimizer.type) == 0) {
    return std::string(name_of(table.config.optimizer.type));
  }
  if (table.config.num_embeddings > support.max_table_elements / table.config.embedding_dim) {
    return fmt::format("tables of more than {} elements", support.max_table_elements);
  }
  if (table.has_stray_width(support.column_multiple)) {
    return fmt::format("shards whose width is no multiple of {}", support.column_multiple);
  }
  for (const TableNeed& need : table_needs()) {
    if (need.holds(table) && !support.features.contains(need.feature)) {
      return std::string(need.feature);
    }
  }
  return std::nullopt;
}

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
  table.min_partition = splits_columns(type) ? 4 : 0;
}

PlannedCase::PlannedCase(const Scenario& given)
    : scenario(given), config(embeddings_of(given)), plan(make_plan(config, world_of(given))) {}

bool PlannedTable::has_empty_shard() const {
  return std::ranges::any_of(plan.shards, [](const Shard& each) { return each.rows.size() == 0; });
}

bool PlannedTable::has_stray_width(std::int64_t multiple) const {
  return std::ranges::any_of(
      plan.shards, [&](const Shard& each) { return each.columns.size() % multiple != 0; });
}

std::optional<std::int64_t> common_modulus(const EmbeddingsConfig& config,
                                           const std::string& feature) {
  std::optional<std::int64_t> modulus;
  for (const TableConfig& table : config.tables) {
    if (!reads_feature(table, feature)) continue;
    if (table.managed_collision || table.bounds_check != BoundsCheck::Modulo ||
        modulus.value_or(table.num_embeddings) != table.num_embeddings) {
      return std::nullopt;
    }
    modulus = table.num_embeddings;
  }
  return modulus;
}

std::vector<std::string_view> feature_names() {
  std::vector<std::string_view> names;
  for (const TableNeed& need : table_needs()) names.emplace_back(need.feature);
  for (const CaseNeed& need : case_needs()) names.emplace_back(need.feature);
  for (const StepNeed& need : step_needs()) names.emplace_back(need.feature);
  return names;
}

std::vector<std::string_view> needs_of(const PlannedCase& planned, const StepInputs* first_step) {
  std::set<std::string_view> needs;
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    for (const TableNeed& need : table_needs()) {
      if (need.holds({planned, index})) needs.insert(need.feature);
    }
  }
  for (const CaseNeed& need : case_needs()) {
    if (need.holds(planned.scenario)) needs.insert(need.feature);
  }
  const auto add_step = [&](const StepInputs& step) {
    for (const StepNeed& need : step_needs()) {
      if (has_need(step, need)) needs.insert(need.feature);
    }
  };
  if (first_step != nullptr) add_step(*first_step);
  if (!planned.scenario.batches.empty()) {
    const std::unique_ptr<BatchLoader> loader = make_batch_loader(planned.scenario);
    while (const std::optional<StepInputs> step = loader->next()) add_step(*step);
  }
  return {needs.begin(), needs.end()};
}

std::optional<std::string> unmet_need(const Support& support, const PlannedCase& planned) {
  for (const CaseNeed& need : needs_beyond_protocol()) {
    if (!need.holds(planned.scenario)) continue;
    return fmt::format("the target protocol does not carry {}{}", need.feature,
                       need.feature == "pipelines" ? "; try --set pipeline=none" : "");
  }
  if (planned.scenario.world_size > support.max_world_size) {
    return fmt::format("the target does not support more than {} ranks", support.max_world_size);
  }
  for (const CaseNeed& need : case_needs()) {
    if (need.holds(planned.scenario) && !support.features.contains(need.feature)) {
      return fmt::format("the target does not support {}", need.feature);
    }
  }
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    const PlannedTable table(planned, index);
    if (const auto what = unmet_table_need(support, table)) {
      return fmt::format("the target does not support {} (table {:?})", *what, table.config.name);
    }
  }
  return std::nullopt;
}

std::optional<std::string> unmet_need(const Support& support, const StepInputs& step) {
  for (const StepNeed& need : step_needs()) {
    if (support.features.contains(need.feature) || !has_need(step, need)) continue;
    return fmt::format("the target does not support {} (step {})", need.feature, step.info.step);
  }
  return std::nullopt;
}

}  // namespace shardsim::sim::targets
