#include <algorithm>
#include <array>
#include <string_view>

#include "shardsim/core/lookup.h"
#include "shardsim/fuzz/conditions.h"

namespace shardsim::sim::fuzz {
namespace {

// Beside the alternatives of one choice.
constexpr std::array<std::array<std::string_view, 2>, 13> kExclusions = {{
    {"pooling=none", "weighted"},
    {"pooling=none", "position weights"},
    {"pooling=sum", "index dedup"},
    {"pooling=mean", "index dedup"},
    {"weighted", "index dedup"},
    {"position weights", "index dedup"},
    {"mch", "replicas"},
    {"mpzch", "replicas"},
    {"mch", "sharding_type=data_parallel"},
    {"mpzch", "sharding_type=data_parallel"},
    {"explicit shards", "sharding_type=data_parallel"},
    {"explicit shards", "planner"},
    {"evaluation steps", "pipeline=eval"},
}};

template <typename Enum>
void add_alternatives(std::vector<Condition>& features, const std::string& choice,
                      Enum (*value_of)(Run), bool is_varied = false) {
  for (const Enum value : values_of<Enum>()) {
    features.push_back({choice + "=" + std::string(name_of(value)),
                        [=](Run run) { return value_of(run) == value; }, choice, is_varied});
  }
}

bool manages_collisions_by(Run run, CollisionKind kind) {
  return run.config.managed_collision && run.config.managed_collision->kind == kind;
}

bool has_explicit_shards(Run run) {
  const TableConfig& table = run.config;
  return !table.ranks.empty() || !table.row_sizes.empty() || !table.row_capacities.empty() ||
         !table.column_sizes.empty();
}

bool has_replicas(Run run) {
  const std::int32_t group_size = run.scenario.embeddings.replication.sharding_group_size;
  return group_size > 0 && group_size < run.scenario.world_size;
}

bool shares_a_feature(Run run) {
  const std::vector<std::string> own = features_of(run.config);
  return std::ranges::any_of(run.scenario.embeddings.tables, [&](const TableConfig& other) {
    return other.name != run.config.name &&
           std::ranges::find_first_of(own, features_of(other)) != own.end();
  });
}

bool has_variable_batch(Run run) {
  if (run.scenario.batches.empty()) return run.bags.samples_per_bag > 1;
  for (const LiteralBatch& batch : run.scenario.batches) {
    for (const std::string& name : features_of(run.config)) {
      const auto feature = batch.features.find(name);
      if (feature != batch.features.end() && !feature->second.inverse_indices.empty()) return true;
    }
  }
  return false;
}

bool has_uneven_batches(Run run) {
  return std::ranges::any_of(run.lookups, [&](const RecordedLookup* lookup) {
    return lookup->ids.size() != run.lookups.front()->ids.size();
  });
}

bool has_quantized_comms(Run run) {
  const QuantizedCommsConfig& qcomms = run.scenario.embeddings.qcomms;
  return qcomms.forward_precision != Precision::Fp32 ||
         qcomms.backward_precision != Precision::Fp32;
}

bool has_evaluation_steps(Run run) {
  return run.scenario.pipeline != PipelineType::Eval &&
         std::ranges::any_of(run.lookups, [](const auto* lookup) { return !lookup->grad; });
}

bool has_lost_a_rank(Run run) {
  return run.scenario.faults.dead_rank >= 0 && !run.verdict.findings.empty();
}

std::vector<Condition> list_features() {
  std::vector<Condition> features = {
      {"several hosts", [](Run run) { return world_of(run.scenario).host_count() > 1; }, "", true},
      {"uneven batches", has_uneven_batches, "", true},
      {"literal batches", [](Run run) { return !run.scenario.batches.empty(); }, "", true},
      {"shuffled keys", [](Run run) { return run.scenario.data.shuffle_keys; }, "", true},
      {"slow rank", [](Run run) { return run.scenario.faults.slow_rank >= 0; }},
      {"dying rank", has_lost_a_rank},
      {"checkpoint", [](Run run) { return run.scenario.checkpoint.has_value(); }},
      {"pools", [](Run run) { return !run.scenario.pools.empty(); }},
      {"variable batch", has_variable_batch},
      {"evaluation steps", has_evaluation_steps},
      {"float arithmetic", [](Run run) { return run.scenario.arithmetic == Arithmetic::Float; }},
      {"replicas", has_replicas},
      {"quantized comms", has_quantized_comms},
      {"planner", [](Run run) { return !run.config.sharding_type; }},
      {"explicit shards", has_explicit_shards},
      {"huge table", [](Run run) { return run.config.num_embeddings > (1LL << 30); }},
      {"several features", [](Run run) { return run.config.feature_names.size() > 1; }},
      {"shared feature", shares_a_feature},
      {"weighted", [](Run run) { return run.config.weighted; }},
      {"position weights", [](Run run) { return run.config.feature_processor.has_value(); }},
      {"index dedup", [](Run run) { return run.config.use_index_dedup; }},
      {"fp16 table", [](Run run) { return run.config.data_type == Precision::Fp16; }},
      {"dense kernel", [](Run run) { return run.config.compute_kernel == ComputeKernel::Dense; },
       "kernel"},
      {"uvm kernel", [](Run run) { return run.config.compute_kernel > ComputeKernel::Dense; },
       "kernel"},
      {"sparse storage", [](Run run) { return run.config.storage == RowStorage::Sparse; }},
      {"mch", [](Run run) { return manages_collisions_by(run, CollisionKind::Mch); }, "ids"},
      {"mpzch", [](Run run) { return manages_collisions_by(run, CollisionKind::Mpzch); }, "ids"},
      {"plain hash", [](Run run) { return manages_collisions_by(run, CollisionKind::Hash); },
       "ids"},
      {"bounds check", [](Run run) { return run.config.bounds_check != BoundsCheck::Error; },
       "ids"},
  };
  add_alternatives<ShardingType>(
      features, "sharding_type", [](Run run) { return run.summary.sharding_type; }, true);
  add_alternatives<PipelineType>(
      features, "pipeline", [](Run run) { return run.scenario.pipeline; }, true);
  add_alternatives<Pooling>(features, "pooling", [](Run run) { return run.config.pooling; });
  add_alternatives<OptimizerType>(features, "optimizer",
                                  [](Run run) { return run.config.optimizer.type; });
  return features;
}

}  // namespace

const std::vector<Condition>& feature_conditions() {
  static const std::vector<Condition> kFeatures = list_features();
  return kFeatures;
}

bool can_go_together(const Condition& first, const Condition& second) {
  if (!first.choice.empty() && first.choice == second.choice) return false;
  return std::ranges::none_of(kExclusions, [&](const auto& pair) {
    return std::ranges::count(pair, first.name) + std::ranges::count(pair, second.name) == 2;
  });
}

}  // namespace shardsim::sim::fuzz
