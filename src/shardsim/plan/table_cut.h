#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/traits.h"
#include "shardsim/plan/plan.h"
#include "shardsim/plan/split_rule.h"

// The geometry of one table under one sharding type, apart from where the planner puts it.
namespace shardsim::planning {

/// What a table's `ranks`, `row_sizes` and `row_capacities` say under one type.
struct RankList {
  std::int32_t row_shard_count = 1;
  /// Runs of `row_shard_count` ranks, which take the column blocks in turn. Empty if the
  /// planner is to place them.
  std::vector<Rank> ranks;
};

/// Requires only that the listed ranks are in the group.
[[nodiscard]] RankList rank_list_of(const TableConfig& table, ShardingType type, World group);

/// Requires a table under MPZCH.
[[nodiscard]] std::int64_t bucket_count_of(const TableConfig& table, std::int32_t row_shard_count);

/// The first MPZCH bucket that starts at or after `row`; `bucket_count` if there is none.
[[nodiscard]] std::int64_t first_bucket_from(std::int64_t row, std::int64_t row_count,
                                             std::int64_t bucket_count);

/// The least width of the table's column blocks.
[[nodiscard]] std::int64_t min_partition_of(const TableConfig& table);

struct TableCut {
  ShardingType type = ShardingType::RowWise;
  std::vector<Range> rows;
  std::vector<Range> buckets;  ///< Of each row shard, under MPZCH.
  std::vector<Range> columns;
  std::vector<Rank> ranks;  ///< As in RankList.
};

/// Requires that validation allows the type. `min_partition` applies unless the table's own keys
/// fix the blocks.
[[nodiscard]] TableCut cut_table(const TableConfig& table, ShardingType type,
                                 std::int64_t min_partition, World group, const SplitRule& rule);

/// Assigns the cut's shards to `ranks` in turn. A data-parallel table is copied to the world
/// instead.
[[nodiscard]] TablePlan place_cut(const TableConfig& table, const TableCut& cut,
                                  std::span<const Rank> ranks, World world, const SplitRule& rule);

}  // namespace shardsim::planning
