#include "shardsim/scenario/scenario.h"

#include <algorithm>
#include <numeric>

#include "shardsim/core/text.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim {

SHARDSIM_DEFINE_NAMES(sim::Arithmetic, "exact", "float")
SHARDSIM_DEFINE_NAMES(PipelineType, "none", "base", "sparse_dist", "prefetch", "semi_sync",
                      "staged", "eval")
SHARDSIM_DEFINE_NAMES(sim::DataFormat, "guess", "synthetic", "criteo", "movielens", "csv", "jsonl")
SHARDSIM_DEFINE_NAMES(sim::IdDistribution, "uniform", "zipf", "hot_set", "auto")

}  // namespace shardsim

namespace shardsim::sim {
namespace {

constexpr std::int64_t kSimulatedFlatShardBytes = std::int64_t{1} << 20;

/// Sets a value that the user left alone. One built in code counts as given unless it is
/// `fallback`.
template <typename T>
void derive(const Scenario& scenario, const std::string& key, T& value, T fallback, T derived) {
  if (value == fallback && !scenario.locations.contains(key)) value = derived;
}

std::int64_t largest_batch_size(const Scenario& scenario) {
  std::int64_t largest = 1;
  for (const LiteralBatch& batch : scenario.batches) {
    largest = std::max(largest, sample_count_of(batch));
  }
  if (!scenario.batches.empty()) return largest;
  for (const std::int64_t size : scenario.batch_sizes) largest = std::max(largest, size);
  return largest;
}

/// Only synthetic bags have a length that is known without reading them.
double pooling_factor_of(const Scenario& scenario, std::size_t table) {
  const SyntheticBags bags = synthetic_bags_of(scenario, table);
  if (reads_file(scenario) || !scenario.batches.empty() || bags.max_length <= 0) return 1;
  return static_cast<double>(bags.min_length + bags.max_length) / 2;
}

// A preference yields to keys that allow none of its types.
void keep_to_preferred_types(const Scenario& scenario, TableConfig& table) {
  const auto preferred = scenario.preferred_sharding_types.find(table.name);
  if (preferred == scenario.preferred_sharding_types.end() || table.sharding_type) return;
  std::vector<ShardingType> types;
  for (const ShardingType type : preferred->second) {
    const bool is_allowed =
        table.sharding_types.empty() || std::ranges::count(table.sharding_types, type) > 0;
    if (is_allowed && std::ranges::count(types, type) == 0) types.push_back(type);
  }
  if (!types.empty()) table.sharding_types = types;
}

}  // namespace

World world_of(const Scenario& scenario) {
  return {scenario.world_size,
          scenario.local_world_size == 0 ? scenario.world_size : scenario.local_world_size};
}

std::string why_no_collection(const Scenario& scenario) {
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  if (tables.empty()) return "there is no table";
  if (scenario.checkpoint) return "[checkpoint] changes the plan on the way";
  if (scenario.faults.dead_rank >= 0) return "a rank is to die";
  if (scenario.pipeline == PipelineType::SemiSync) return "semi_sync reads stale rows";
  const bool has_clock = std::ranges::any_of(tables, [](const TableConfig& table) {
    return table.managed_collision && table.managed_collision->kind == CollisionKind::Mpzch;
  });
  return has_clock && !scenario.eval_steps.empty() ? "its MPZCH clock does not count evaluations"
                                                   : "";
}

std::int64_t step_count_of(const Scenario& scenario) {
  if (scenario.batches.empty()) return scenario.steps;
  return std::ranges::max_element(scenario.batches, {}, &LiteralBatch::step)->step + 1;
}

std::int64_t batch_size_of(const Scenario& scenario, Rank rank) {
  SHARDSIM_ASSERT(!scenario.batch_sizes.empty());
  return scenario.batch_sizes[rank % count_of(scenario.batch_sizes)];
}

bool reads_file(const Scenario& scenario) {
  return scenario.batches.empty() && !scenario.data.paths.empty();
}

std::string collection_of(const Scenario& scenario, const std::string& table) {
  const auto found = scenario.collections.find(table);
  return found == scenario.collections.end() ? "" : found->second;
}

SourceLocation location_of(const Scenario& scenario, std::string key) {
  while (!key.empty()) {
    if (const auto found = scenario.locations.find(key); found != scenario.locations.end()) {
      return found->second;
    }
    const std::size_t last_part = key.find_last_of(".[");
    key.resize(last_part == std::string::npos ? 0 : last_part);
  }
  return {escape_controls(scenario.path)};
}

EmbeddingsConfig embeddings_of(const Scenario& scenario) {
  const EmbeddingsConfig base;
  const TableConfig base_table;
  EmbeddingsConfig config = scenario.embeddings;
  config.seed = scenario.seed;
  config.dyadic_weights = scenario.arithmetic == Arithmetic::Exact;
  derive(scenario, "flat_shard_limit_bytes", config.flat_shard_limit_bytes,
         base.flat_shard_limit_bytes, kSimulatedFlatShardBytes);
  derive(scenario, "topology.batch_size", config.topology.batch_size, base.topology.batch_size,
         largest_batch_size(scenario));
  for (std::size_t i = 0; i < config.tables.size(); ++i) {
    TableConfig& table = config.tables[i];
    const std::string path = "tables[" + std::to_string(i) + "].";
    derive(scenario, path + "pooling_factor", table.pooling_factor, base_table.pooling_factor,
           pooling_factor_of(scenario, i));
    keep_to_preferred_types(scenario, table);
    if (reads_file(scenario) && !table.managed_collision) {
      derive(scenario, path + "bounds_check", table.bounds_check, base_table.bounds_check,
             BoundsCheck::Modulo);
    }
  }
  return config;
}

Scenario with_world(Scenario scenario, std::int32_t world_size) {
  scenario.world_size = world_size;
  for (std::int32_t* size :
       {&scenario.local_world_size, &scenario.embeddings.replication.sharding_group_size}) {
    if (*size > 0) *size = std::gcd(*size, world_size);
  }
  return scenario;
}

}  // namespace shardsim::sim
