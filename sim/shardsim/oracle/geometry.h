#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"

namespace shardsim::sim::oracle {

/// Which ranks share a replica of the sharded tables.
class Replication {
 public:
  Replication(const ReplicationConfig& config, std::int32_t world_size);

  [[nodiscard]] std::int32_t world_size() const { return world_size_; }
  [[nodiscard]] std::int32_t group_size() const { return group_size_; }
  [[nodiscard]] std::int32_t replica_count() const { return world_size_ / group_size_; }
  [[nodiscard]] std::int32_t replica_of(Rank rank) const;
  /// Ascending.
  [[nodiscard]] std::vector<Rank> group_of(std::int32_t replica) const;

 private:
  std::int32_t world_size_;
  std::int32_t group_size_;
  bool consecutive_;
};

/// A table's shard boundaries, as the ranks published them. A data-parallel table is one shard.
struct TableGeometry {
  ShardingType sharding_type = ShardingType::RowWise;
  std::vector<Range> row_shards;
  std::vector<Range> column_blocks;
  std::vector<std::int64_t> slot_counts;  ///< Per row shard, under managed collision.
  std::vector<Range> buckets;             ///< Per row shard, under MPZCH.
};

/// The bucket that TorchRec's routing by ranges of [0, input_hash_size) gives an id.
[[nodiscard]] std::int64_t id_bucket(std::int64_t id, std::int64_t input_hash_size,
                                     std::int64_t bucket_count);

/// The global row at which an MPZCH bucket starts.
[[nodiscard]] std::int64_t bucket_start(std::int64_t bucket, std::int64_t row_count,
                                        std::int64_t bucket_count);

/// Finds the row shard that owns an id.
class Owners {
 public:
  Owners(const TableConfig& table, const TableGeometry& geometry);

  /// Without managed collision, requires a row of the table.
  [[nodiscard]] std::int32_t row_shard_of(std::int64_t id) const;

 private:
  enum class Rule : std::uint8_t { Row, HashedRow, Bucket };

  Rule rule_ = Rule::Row;
  std::int64_t input_hash_size_ = 0;
  std::vector<std::int64_t> ends_;  ///< Of each row shard's rows or buckets.
};

}  // namespace shardsim::sim::oracle
