#pragma once

#include <cstdint>

#include "shardsim/core/hash.h"
#include "shardsim/core/id_hash.h"
#include "shardsim/core/index.h"
#include "shardsim/plan/arithmetic.h"

// The arithmetic of routing, as plain data and constexpr functions that any device can run.
namespace shardsim {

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

  [[nodiscard]] constexpr IdHome home_of(std::int64_t id, const Range* held) const {
    if (kind == Kind::OneShard) return {0, id};
    if (kind == Kind::EvenRows) return {static_cast<std::int32_t>(id / block), id % block};
    if (kind == Kind::Buckets) return {shard_at(bucket_of(id, input_hash_size, extent), held), id};
    if (kind == Kind::ModuloRows) return {shard_at(bucket_of(id, 0, extent), held), id};
    if (kind == Kind::HashedRows) {
      const std::uint64_t row =
          inline_hash_id(id, kRoutingHashSeed) % static_cast<std::uint64_t>(extent);
      return {shard_at(static_cast<std::int64_t>(row), held), id};
    }
    const std::int32_t shard = shard_at(id, held);
    return {shard, id - held[shard].begin};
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

}  // namespace shardsim
