#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"

namespace shardsim {

struct Shard {
  Rank rank = 0;  ///< In the sharding group, or for a data-parallel table in the world.
  Range rows;
  Range columns;
  /// Under managed collision, this shard's part of the table's slots. They are its first rows; any
  /// other rows are its fallback range. Every row is a slot under MPZCH.
  Range zch_slots;
  Range buckets;  ///< MPZCH.

  friend bool operator==(const Shard&, const Shard&) = default;
};

/// Every sharding type is a grid: column blocks that are all split into the same row shards. A
/// data-parallel table is the exception, with one whole copy for each rank of the world.
struct TablePlan {
  ShardingType sharding_type = ShardingType::RowWise;
  std::int64_t row_count = 0;
  std::int64_t column_count = 0;
  std::int64_t zch_size = 0;
  std::int64_t bucket_count = 0;
  std::int32_t row_shard_count = 1;
  /// Block by block, and by ascending row within a block. The row shards of a block are on
  /// different ranks; for table-row-wise and grid tables those ranks share a host.
  std::vector<Shard> shards;

  [[nodiscard]] std::int32_t column_block_count() const {
    if (sharding_type == ShardingType::DataParallel) return 1;
    return static_cast<std::int32_t>(shards.size()) / row_shard_count;
  }
};

struct ShardingPlan {
  World world;
  World group;  ///< One sharding group, which is the world unless the model is 2D parallel.
  std::vector<TablePlan> tables;
};

}  // namespace shardsim
