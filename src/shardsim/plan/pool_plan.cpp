#include "shardsim/plan/pool_plan.h"

#include <algorithm>
#include <set>

#include "shardsim/plan/constraints.h"

namespace shardsim {
namespace {

void validate_pool(const PoolConfig& config) {
  constexpr std::int64_t kMaxEntryElements = std::int64_t{1} << 20;
  const planning::ConfigSection section("");
  section.require_at_least("pool_size", config.pool_size, 1);
  if (config.feature_max_lengths.empty() == (config.dim == 0)) {
    throw section.error("dim", "a pool needs exactly one of dim and feature_max_lengths",
                        "Give dim for a tensor pool, or feature_max_lengths for a KJT pool.");
  }
  if (config.feature_max_lengths.empty()) {
    section.require_between("dim", config.dim, 1, kMaxEntryElements);
    if (!config.weighted) return;
    throw section.error("weighted", "a tensor pool has no ids to weight", "Remove weighted.");
  }
  std::set<std::string_view> names;
  for (const PoolFeature& feature : config.feature_max_lengths) {
    section.require_between("feature_max_lengths", feature.max_length, 0, kMaxEntryElements);
    if (names.insert(feature.name).second) continue;
    throw section.error("feature_max_lengths", "a feature is listed twice", "List each once.");
  }
}

}  // namespace

RowHome PoolPlan::home_of(GlobalRow row) const {
  const std::int64_t id = to_underlying(row);
  const auto shard = std::ranges::upper_bound(shards, id, {}, &Range::end);
  SHARDSIM_ASSERT(shard != shards.end() && shard->contains(id));
  return {static_cast<std::int32_t>(shard - shards.begin()), local_row_of(row, *shard)};
}

PoolPlan plan_pool(const PoolConfig& config, World world, const SplitRule& rule) {
  validate_pool(config);
  const bool replicated = config.sharding_type == PoolSharding::ReplicatedRowWise;
  PoolPlan plan{.shards =
                    rule.split_rows(config.pool_size, replicated ? world.local_size : world.size)};
  plan.devices.resize(plan.shards.size());
  for (std::size_t shard = 0; !config.device_map.empty() && shard < plan.shards.size(); ++shard) {
    plan.devices[shard] = config.device_map[shard % config.device_map.size()];
  }
  return plan;
}

}  // namespace shardsim
