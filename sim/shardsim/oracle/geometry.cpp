#include "shardsim/oracle/geometry.h"

#include <algorithm>

#include "shardsim/core/hash.h"

namespace shardsim::sim::oracle {

Replication::Replication(const ReplicationConfig& config, std::int32_t world_size)
    : world_size_(world_size),
      group_size_(config.sharding_group_size > 0 ? config.sharding_group_size : world_size),
      consecutive_(config.use_inter_host_allreduce) {}

std::int32_t Replication::replica_of(Rank rank) const {
  return consecutive_ ? rank / group_size_ : rank % replica_count();
}

std::vector<Rank> Replication::group_of(std::int32_t replica) const {
  std::vector<Rank> group(group_size_);
  for (std::int32_t member = 0; member < group_size_; ++member) {
    group[member] =
        consecutive_ ? replica * group_size_ + member : member * replica_count() + replica;
  }
  return group;
}

std::int64_t id_bucket(std::int64_t id, std::int64_t input_hash_size, std::int64_t bucket_count) {
  const auto pattern = static_cast<std::uint64_t>(id);
  const auto count = static_cast<std::uint64_t>(bucket_count);
  if (input_hash_size > 0) {
    const std::uint64_t span = (static_cast<std::uint64_t>(input_hash_size) + count - 1) / count;
    if (pattern / span < count) return static_cast<std::int64_t>(pattern / span);
  }
  return static_cast<std::int64_t>(pattern % count);
}

std::int64_t bucket_start(std::int64_t bucket, std::int64_t row_count, std::int64_t bucket_count) {
  __extension__ using Wide = __int128;
  return static_cast<std::int64_t>(Wide{row_count} * bucket / bucket_count);
}

Owners::Owners(const TableConfig& table, const TableGeometry& geometry) {
  const auto& collision = table.managed_collision;
  if (collision) input_hash_size_ = collision->input_hash_size;
  if (collision && collision->kind == CollisionKind::Mpzch) {
    rule_ = Rule::Bucket;
    for (const Range buckets : geometry.buckets) ends_.push_back(buckets.end);
  } else if (collision && collision->kind == CollisionKind::Hash) {
    // Each row is one bucket.
    rule_ = Rule::Bucket;
    for (const Range rows : geometry.row_shards) ends_.push_back(rows.end);
  } else if (input_hash_size_ > 0) {
    // Each shard that has rows is one bucket.
    rule_ = Rule::Bucket;
    std::int64_t bucket_count = 0;
    for (const Range rows : geometry.row_shards) {
      if (rows.size() > 0) ++bucket_count;
      ends_.push_back(bucket_count);
    }
  } else {
    rule_ = collision ? Rule::HashedRow : Rule::Row;
    for (const Range rows : geometry.row_shards) ends_.push_back(rows.end);
  }
}

std::int32_t Owners::row_shard_of(std::int64_t id) const {
  std::int64_t place = id;
  if (rule_ == Rule::Bucket) place = id_bucket(id, input_hash_size_, ends_.back());
  if (rule_ == Rule::HashedRow) {
    place = static_cast<std::int64_t>(hash_id(id, kRoutingHashSeed) %
                                      static_cast<std::uint64_t>(ends_.back()));
  }
  return static_cast<std::int32_t>(std::ranges::upper_bound(ends_, place) - ends_.begin());
}

}  // namespace shardsim::sim::oracle
