#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/collision/mch_index.h"

namespace shardsim::collision {

/// Aligned, so that reading one costs one cache line.
struct alignas(32) Usage {
  std::int64_t id = 0;
  std::int64_t count = 0;
  std::int64_t time = 0;
  std::int64_t last_entry = -1;  ///< Of a resident: the number of its latest entry in the history.
};

/// A few ids, sorted into residents and others. Only the counted parts of its arrays are set.
struct Matches {
  /// Enough to keep the memory busy, and few enough that what is prefetched stays in the cache.
  static constexpr std::int64_t kMostIds = 128;

  std::int64_t hit_count;
  std::int64_t miss_count;
  std::array<std::int32_t, kMostIds> hits;  ///< Places among the ids, as are `misses`.
  std::array<std::int32_t, kMostIds> misses;
  std::array<std::int64_t, kMostIds> positions;  ///< Of each id that hits.
  std::array<std::uint64_t, kMostIds> hashes;
};

/// The residents of an MCH shard, by position and by id.
class ResidentList {
 public:
  [[nodiscard]] std::int64_t size() const { return count_of(usages_); }
  [[nodiscard]] std::span<const Usage> all() const { return usages_; }
  /// Ids change only through `vacate` and `seat`.
  [[nodiscard]] Usage& operator[](std::int64_t position) { return usages_[position]; }

  /// The position, or TagIndex::kAbsent.
  [[nodiscard]] std::int64_t find(std::int64_t id) const {
    return usages_.empty() ? TagIndex::kAbsent
                           : index_.find(TagIndex::hash_of(id), id, usages_.data());
  }
  /// Requires at most Matches::kMostIds ids.
  void match(std::span<const std::int64_t> ids, Matches& matches) const;

  /// Adds vacant positions. Requires that there are none so far.
  void extend(std::int64_t count);
  void vacate(std::int64_t position) {
    index_.erase(TagIndex::hash_of(usages_[position].id), position);
  }
  /// Requires a vacant position, and an id that has none.
  void seat(const Usage& usage, std::int64_t position) {
    usages_[position] = usage;
    index_.insert(TagIndex::hash_of(usage.id), position);
  }
  [[gnu::always_inline]] void prefetch(std::int64_t id, std::int64_t position) const {
    index_.prefetch(TagIndex::hash_of(id));
    __builtin_prefetch(&usages_[position]);
  }

 private:
  std::vector<Usage> usages_;
  TagIndex index_;
};

}  // namespace shardsim::collision
