#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shardsim/plan/planner.h"

namespace shardsim::plan_testing {

using Sizes = std::vector<std::int64_t>;
using Ranks = std::vector<Rank>;
using enum ShardingType;

inline TableConfig table_of(std::int64_t rows, std::int64_t columns,
                            std::optional<ShardingType> type = {}, std::string name = "t") {
  return {.name = std::move(name),
          .num_embeddings = rows,
          .embedding_dim = columns,
          .sharding_type = type};
}

inline ManagedCollisionConfig mpzch_of(std::int64_t bucket_count) {
  return {.kind = CollisionKind::Mpzch,
          .eviction_policy = EvictionPolicy::None,
          .total_num_buckets = bucket_count};
}

inline TablePlan plan_of(const TableConfig& table, World world,
                         const SplitRule& rule = SplitRule()) {
  return make_plan({.tables = {table}}, world, rule).tables[0];
}

inline Ranks ranks_of(const TablePlan& plan) {
  Ranks ranks;
  for (const Shard& shard : plan.shards) ranks.push_back(shard.rank);
  return ranks;
}

inline Sizes sizes_of(const TablePlan& plan, Range Shard::*range) {
  Sizes sizes;
  for (const Shard& shard : plan.shards) sizes.push_back((shard.*range).size());
  return sizes;
}

}  // namespace shardsim::plan_testing
