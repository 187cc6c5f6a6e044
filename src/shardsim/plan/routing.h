#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/index.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/plan/plan.h"

// The arithmetic of routing is plain data and constexpr functions, so that any device can run it.
namespace shardsim {

struct RowHome {
  std::int32_t row_shard = 0;
  LocalRow row{};
};

/// Where an id goes, and what its owner receives.
struct IdHome {
  std::int32_t row_shard = 0;
  std::int64_t id = 0;  ///< The local row, or the raw id under managed collision.
};

/// TorchRec's rule: u / s with s = ceil(input_hash_size / bucket_count), or u mod bucket_count
/// where that is past the last bucket or input_hash_size is 0.
[[nodiscard]] constexpr std::int64_t bucket_of(std::int64_t id, std::int64_t input_hash_size,
                                               std::int64_t bucket_count) {
  const auto pattern = static_cast<std::uint64_t>(id);
  const auto buckets = static_cast<std::uint64_t>(bucket_count);
  if (input_hash_size > 0) {
    const auto span = static_cast<std::uint64_t>(divide_rounding_up(input_hash_size, bucket_count));
    if (pattern / span < buckets) return static_cast<std::int64_t>(pattern / span);
  }
  return static_cast<std::int64_t>(pattern % buckets);
}

/// The global rows of an MPZCH bucket. It ends at row floor(row_count × (bucket + 1) /
/// bucket_count). Row shard p of P holds floor(bucket_count / P) whole buckets, and one more if p
/// is below the remainder, unless the table gives row_sizes or row_capacities.
[[nodiscard]] constexpr Range bucket_rows(std::int64_t bucket, std::int64_t row_count,
                                          std::int64_t bucket_count) {
  return {share_of(row_count, bucket, bucket_count), share_of(row_count, bucket + 1, bucket_count)};
}

/// What a Router has worked out for its table. `held` has what each row shard holds of
/// [0, extent): rows or buckets, as the kind says.
struct RouteRule {
  enum class Kind : std::uint8_t { OneShard, EvenRows, Rows, HashedRows, ModuloRows, Buckets };

  Kind kind = Kind::Rows;
  std::int32_t shard_count = 1;
  std::int64_t extent = 0;
  std::int64_t block = 0;  ///< If positive, position p is in shard p / block.
  std::int64_t input_hash_size = 0;

  /// Requires a table whose ids are its rows.
  [[nodiscard]] constexpr RowHome home_of(GlobalRow row, const Range* held) const {
    const std::int64_t position = to_underlying(row);
    if (kind == Kind::OneShard) return {0, LocalRow{position}};
    if (kind == Kind::EvenRows) {
      return {static_cast<std::int32_t>(position / block), LocalRow{position % block}};
    }
    const std::int32_t shard = shard_at(position, held);
    return {shard, local_row_of(row, held[shard])};
  }

  [[nodiscard]] constexpr IdHome route(std::int64_t id, const Range* held) const {
    if (kind == Kind::OneShard || kind == Kind::EvenRows || kind == Kind::Rows) {
      const RowHome home = home_of(GlobalRow{id}, held);
      return {home.row_shard, to_underlying(home.row)};
    }
    if (kind == Kind::Buckets) return {shard_at(bucket_of(id, input_hash_size, extent), held), id};
    if (kind == Kind::ModuloRows) return {shard_at(bucket_of(id, 0, extent), held), id};
    const std::uint64_t row =
        inline_hash_id(id, kRoutingHashSeed) % static_cast<std::uint64_t>(extent);
    return {shard_at(static_cast<std::int64_t>(row), held), id};
  }

  [[nodiscard]] constexpr std::int32_t shard_at(std::int64_t position, const Range* held) const {
    if (block > 0) return static_cast<std::int32_t>(position / block);
    // The last shard takes whatever no other does, so even a faulty split gives a shard that
    // exists.
    std::int32_t first = 0;
    for (std::int32_t last = shard_count - 1; first < last;) {
      const std::int32_t middle = first + (last - first) / 2;
      if (held[middle].end <= position) {
        first = middle + 1;
      } else {
        last = middle;
      }
    }
    return first;
  }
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
  [[nodiscard]] IdHome route(std::int64_t id) const { return rule_.route(id, held_.data()); }
  [[nodiscard]] std::int32_t row_shard_of(std::int64_t id) const { return route(id).row_shard; }

  /// For a device that routes by itself.
  [[nodiscard]] const RouteRule& rule() const { return rule_; }
  [[nodiscard]] const std::vector<Range>& held() const { return held_; }

 private:
  RouteRule rule_;
  std::vector<Range> held_;
};

}  // namespace shardsim
