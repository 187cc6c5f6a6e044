#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

/// Where an id goes, and what its owner receives.
struct IdHome {
  std::int32_t row_shard = 0;
  std::int64_t id = 0;  ///< The local row, or the raw id under managed collision.
};

/// Finds the one row shard that owns an id. With u the id read as unsigned:
///  - a plain table: the shard that holds row `id`;
///  - MCH: the shard that holds row hash_id(id, kRoutingHashSeed) mod row_count or, given an
///    input_hash_size, the bucket_of(id)-th of the shards that have rows;
///  - MPZCH: the shard that holds bucket_of(id);
///  - plain hashing: the shard that holds row u mod row_count.
class Router {
 public:
  Router(const TableConfig& table, const TablePlan& plan);

  /// For a plain table, requires 0 <= id < row_count.
  [[nodiscard]] IdHome home_of(std::int64_t id) const {
    if (rule_ == Rule::OneShard) return {0, id};
    if (rule_ == Rule::EvenRows) return {static_cast<std::int32_t>(id / block_), id % block_};
    return computed_home_of(id);
  }

 private:
  enum class Rule : std::uint8_t { OneShard, EvenRows, Rows, HashedRows, ModuloRows, Buckets };

  [[nodiscard]] IdHome computed_home_of(std::int64_t id) const;
  [[nodiscard]] std::int32_t shard_at(std::int64_t position) const;

  Rule rule_ = Rule::Rows;
  /// What each row shard holds of [0, extent_): rows or buckets, as the rule says.
  std::vector<Range> held_;
  std::int64_t extent_ = 0;
  std::int64_t block_ = 0;  ///< If positive, position p is in shard p / block_.
  std::int64_t input_hash_size_ = 0;
};

/// TorchRec's rule: u / s with s = ceil(input_hash_size / bucket_count), or u mod bucket_count
/// where that is past the last bucket or input_hash_size is 0.
[[nodiscard]] std::int64_t bucket_of(std::int64_t id, std::int64_t input_hash_size,
                                     std::int64_t bucket_count);

/// The global rows of an MPZCH bucket. It ends at row floor(row_count × (bucket + 1) /
/// bucket_count). Row shard p of P holds floor(bucket_count / P) whole buckets, and one more if p
/// is below the remainder, unless the table gives row_sizes or row_capacities.
[[nodiscard]] Range bucket_rows(std::int64_t bucket, std::int64_t row_count,
                                std::int64_t bucket_count);

}  // namespace shardsim
