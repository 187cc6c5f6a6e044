#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "shardsim/core/config.h"
#include "shardsim/plan/plan.h"
#include "shardsim/plan/routing.h"

// The local row that an id reads when it is not resident, under each kind of remapper. It depends
// on no state, and is plain data and constexpr functions that any device can run.
namespace shardsim::collision {

/// MCH.
struct FallbackRule {
  std::int64_t slot_count = 0;
  std::int64_t fallback_count = 0;

  [[nodiscard]] constexpr std::int64_t miss_row(std::int64_t id) const {
    if (fallback_count <= 0) return slot_count > 0 ? slot_count - 1 : kNoRow;
    const std::uint64_t hash = inline_hash_id(id, kFallbackHashSeed);
    return slot_count +
           static_cast<std::int64_t>(hash % static_cast<std::uint64_t>(fallback_count));
  }
};

/// Plain hashing. The row is outside the shard if the id belongs to another.
[[nodiscard]] constexpr std::int64_t hashed_local_row(std::int64_t id, std::int64_t row_count,
                                                      Range rows) {
  return to_underlying(local_row_of(GlobalRow{bucket_of(id, 0, row_count)}, rows));
}

[[nodiscard]] constexpr std::uint64_t murmur_finalise(std::uint64_t x) {
  x = (x ^ (x >> 33U)) * 0xff51afd7ed558ccd;
  x = (x ^ (x >> 33U)) * 0xc4ceb9fe1a85ec53;
  return x ^ (x >> 33U);
}

/// Where an id's MPZCH window starts, modulo the window's range: the XOR of the halves of
/// MurmurHash3 x64-128, with seed 0, over the id and eight zero bytes, as in FBGEMM.
[[nodiscard]] constexpr std::uint64_t probe_hash(std::int64_t id) {
  constexpr std::uint64_t kLength = 16;
  const std::uint64_t block =
      std::rotl(static_cast<std::uint64_t>(id) * 0x87c37b91114253d5, 31) * 0x4cf5ad432745937f;
  // The seed and the second half of the input are 0, so their terms drop out.
  std::uint64_t low = std::rotl(block, 27) * 5 + 0x52dce729;
  std::uint64_t high = low * 5 + 0x38495ab5;
  high ^= kLength;
  low = (low ^ kLength) + high;
  high = murmur_finalise(high + low);
  low = murmur_finalise(low) + high;
  return low ^ (high + low);
}

/// The slots that an id may take: `length` of them from `start`, wrapping round within `range`.
struct Window {
  Range range;
  std::int64_t start = 0;
  std::int64_t length = 0;
  std::int64_t fallback_row = 0;

  [[nodiscard]] constexpr bool contains(std::int64_t row) const {
    return range.contains(row) &&
           (row >= start ? row - start : row - start + range.size()) < length;
  }
};

/// MPZCH: finds the windows of one shard, in local rows.
struct WindowRule {
  std::int64_t input_hash_size = 0;
  std::int64_t max_probe = 0;
  std::int64_t reserved_percent = 0;
  std::int64_t row_count = 0;
  std::int64_t bucket_count = 0;
  std::int64_t first_row = 0;
  Range buckets;
  bool disable_fallback = false;

  [[nodiscard]] constexpr std::int64_t bucket_of_id(std::int64_t id) const {
    return bucket_of(id, input_hash_size, bucket_count);
  }

  /// Requires the id's bucket, and that it is one of `buckets`.
  [[nodiscard]] constexpr Window window_of(std::int64_t id, std::int64_t bucket) const {
    const Range rows = bucket_rows(bucket, row_count, bucket_count);
    const std::int64_t reserved =
        std::min(share_of(rows.size(), reserved_percent, 100), rows.size() - 1);
    const Range range{rows.begin - first_row, rows.end - first_row - reserved};
    const std::uint64_t hash = probe_hash(id);
    const std::int64_t start =
        range.begin + static_cast<std::int64_t>(hash % static_cast<std::uint64_t>(range.size()));
    const std::int64_t fallback_row =
        reserved > 0
            ? range.end + static_cast<std::int64_t>(hash % static_cast<std::uint64_t>(reserved))
            : start;
    return {range, start, std::min(max_probe, range.size()), fallback_row};
  }

  [[nodiscard]] constexpr std::int64_t miss_row(const Window& window) const {
    return disable_fallback ? kNoRow : window.fallback_row;
  }
};

[[nodiscard]] inline WindowRule window_rule_of(const ManagedCollisionConfig& config,
                                               const TablePlan& plan, const Shard& shard) {
  return {.input_hash_size = config.input_hash_size,
          .max_probe = config.max_probe,
          .reserved_percent = config.opt_in_prob >= 0 ? config.percent_reserved_slots : 0,
          .row_count = plan.row_count,
          .bucket_count = plan.bucket_count,
          .first_row = shard.rows.begin,
          .buckets = shard.buckets,
          .disable_fallback = config.disable_fallback};
}

[[nodiscard]] inline FallbackRule fallback_rule_of(const Shard& shard) {
  return {shard.zch_slots.size(), shard.rows.size() - shard.zch_slots.size()};
}

/// All that a device needs, besides the residents, to remap the ids of one shard.
struct ShardRule {
  /// The miss row of an id that belongs to another shard.
  static constexpr std::int64_t kStray = -2;

  CollisionKind kind = CollisionKind::Mch;
  bool takes_repeats = true;  ///< See RemapRun::repeats.
  Range rows;
  FallbackRule fallback;
  WindowRule windows;

  [[nodiscard]] constexpr std::int64_t miss_row(std::int64_t id) const {
    if (kind == CollisionKind::Mch) return fallback.miss_row(id);
    if (kind == CollisionKind::Hash) {
      const std::int64_t row = hashed_local_row(id, windows.row_count, rows);
      if (0 <= row && row < rows.size()) return row;
      return kStray;
    }
    const std::int64_t bucket = windows.bucket_of_id(id);
    if (!windows.buckets.contains(bucket)) return kStray;
    return windows.miss_row(windows.window_of(id, bucket));
  }
};

[[nodiscard]] inline ShardRule shard_rule_of(const ManagedCollisionConfig& config,
                                             const TablePlan& plan, const Shard& shard) {
  return {config.kind, config.history == CollisionHistory::All, shard.rows, fallback_rule_of(shard),
          window_rule_of(config, plan, shard)};
}

}  // namespace shardsim::collision
