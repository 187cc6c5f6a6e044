#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::collision {

/// Asks for huge pages under a large block that is yet to be touched.
void advise_huge_pages(void* data, std::size_t size_bytes);

/// Makes room for `count` values that will be read at random, where small pages miss the TLB.
template <typename T>
void reserve_for_random_access(std::vector<T>& values, std::size_t count) {
  if (count <= values.capacity()) return;
  std::vector<T> larger;
  larger.reserve(std::max(count, 2 * values.capacity()));
  advise_huge_pages(larger.data(), larger.capacity() * sizeof(T));
  larger.assign(values.begin(), values.end());
  values = std::move(larger);
}

/// Finds an id's position in a list of records, each with an `id`, that its owner keeps.
///
/// A bucket is one cache line: seven positions, and a word with a byte of each one's hash. One
/// comparison of that word nearly always gives the only record worth reading, so a loop of lookups
/// need not branch on whether they hit, which no processor could predict. The word's last byte
/// counts the ids that found the bucket full and went on to the next.
class TagIndex {
 public:
  static constexpr std::int64_t kAbsent = -1;

  [[nodiscard]] static std::uint64_t hash_of(std::int64_t id) {
    // Two rounds, because one multiplication clusters ids that are evenly spaced.
    const std::uint64_t once = static_cast<std::uint64_t>(id) * 0x9e3779b97f4a7c15;
    return (once ^ (once >> 32U)) * 0xd6e8feb86659fd93;
  }

  /// What it takes once it has grown to hold `count` ids.
  [[nodiscard]] static std::int64_t bytes_for(std::int64_t count) {
    return static_cast<std::int64_t>(bucket_count_for(count) * sizeof(Bucket));
  }

  // All but `reserve` and `clear` require that `reserve` has been called.

  /// GCC drops a call that only prefetches, unless it is inlined first.
  [[gnu::always_inline]] void prefetch(std::uint64_t hash) const {
    __builtin_prefetch(&buckets_[home_of(hash)]);
  }

  struct Guess {
    std::int64_t position;  ///< Where the id most likely is, or 0.
    bool is_only;           ///< It can be nowhere else.
  };

  [[nodiscard]] Guess guess(std::uint64_t hash) const {
    const Bucket& bucket = buckets_[home_of(hash)];
    const std::uint64_t matches = bucket.slots_tagged(tag_of(hash));
    return {bucket.positions[first_of(matches | kLastSlot)] & -std::int64_t{matches != 0},
            ((matches & (matches - 1)) | bucket.tags / kOnePassed) == 0};
  }

  template <typename Record>
  [[nodiscard]] std::int64_t find(std::uint64_t hash, std::int64_t id,
                                  const Record* records) const {
    for (std::size_t at = home_of(hash);;) {
      const Bucket& bucket = buckets_[at];
      for (std::uint64_t left = bucket.slots_tagged(tag_of(hash)); left != 0; left &= left - 1) {
        const std::int64_t position = bucket.positions[first_of(left)];
        if (records[position].id == id) return position;
      }
      if (bucket.tags < kOnePassed) return kAbsent;
      at = next(at);
      if (at == home_of(hash)) return kAbsent;
    }
  }

  /// Requires an id that is absent, and room for it.
  void insert(std::uint64_t hash, std::int64_t position) {
    for (std::size_t at = home_of(hash);; at = next(at)) {
      Bucket& bucket = buckets_[at];
      if (const std::uint64_t vacant = bucket.slots_tagged(0); vacant != 0) {
        bucket.fill(first_of(vacant), tag_of(hash), position);
        return;
      }
      if (bucket.tags < kManyPassed) bucket.tags += kOnePassed;
    }
  }

  /// Returns the id's position, which is `position` if it was absent. Requires room for it.
  template <typename Record>
  [[gnu::always_inline]] std::int64_t find_or_insert(std::uint64_t hash, std::int64_t id,
                                                     const Record* records, std::int64_t position) {
    Bucket& home = buckets_[home_of(hash)];
    const std::uint64_t vacant = home.slots_tagged(0);
    if ((home.slots_tagged(tag_of(hash)) | home.tags / kOnePassed) == 0 && vacant != 0) {
      home.fill(first_of(vacant), tag_of(hash), position);
      return position;
    }
    const std::int64_t known = find(hash, id, records);
    if (known != kAbsent) return known;
    insert(hash, position);
    return position;
  }

  /// Requires that this position was inserted under this hash.
  void erase(std::uint64_t hash, std::int64_t position) {
    for (std::size_t at = home_of(hash);; at = next(at)) {
      Bucket& bucket = buckets_[at];
      for (std::uint64_t left = bucket.slots_tagged(tag_of(hash)); left != 0; left &= left - 1) {
        if (bucket.positions[first_of(left)] != position) continue;
        bucket.tags &= ~(std::uint64_t{0xFF} << (8 * first_of(left)));
        return;
      }
      if (bucket.tags < kManyPassed) bucket.tags -= kOnePassed;
    }
  }

  /// Makes room for `count` ids. It holds those of the first `held_count` records.
  template <typename Record>
  void reserve(std::int64_t count, const Record* records, std::int64_t held_count) {
    if (!buckets_.empty() && count <= kMeanLoad * count_of(buckets_)) return;
    make_empty(bucket_count_for(count));
    for (std::int64_t position = 0; position < held_count; ++position) {
      insert(hash_of(records[position].id), position);
    }
  }

  /// Keeps room for about as many ids as the `held_count` that it had.
  void clear(std::int64_t held_count) {
    make_empty(
        std::min(buckets_.size(), std::bit_ceil(static_cast<std::size_t>(held_count + 256))));
  }

 private:
  static constexpr std::int64_t kMeanLoad = 3;
  static constexpr std::uint64_t kLastSlot = std::uint64_t{0x80} << 48U;
  static constexpr std::uint64_t kOnePassed = std::uint64_t{1} << 56U;
  /// A count that has got this far has lost track, and stays.
  static constexpr std::uint64_t kManyPassed = 0xFF * kOnePassed;

  struct alignas(64) Bucket {
    std::uint64_t tags = 0;  ///< 0 marks a vacant slot.
    std::array<std::int64_t, 7> positions{};

    void fill(unsigned slot, std::uint64_t tag, std::int64_t position) {
      tags |= tag << (8 * slot);
      positions[slot] = position;
    }

    /// The top bit of each byte that equals `tag`.
    [[nodiscard]] std::uint64_t slots_tagged(std::uint64_t tag) const {
      constexpr std::uint64_t kOnes = 0x01010101010101;
      const std::uint64_t difference = tags ^ (tag * kOnes);
      return ~(((difference & (0x7F * kOnes)) + 0x7F * kOnes) | difference) & (0x80 * kOnes);
    }
  };

  [[nodiscard]] static std::size_t bucket_count_for(std::int64_t count) {
    return std::bit_ceil(static_cast<std::size_t>(count / kMeanLoad + 1));
  }
  [[nodiscard]] static unsigned first_of(std::uint64_t slots) {
    return static_cast<unsigned>(__builtin_ctzll(slots)) / 8;
  }
  [[nodiscard]] static std::uint64_t tag_of(std::uint64_t hash) {
    return std::max<std::uint64_t>(hash >> 56U, 1);
  }
  [[nodiscard]] std::size_t home_of(std::uint64_t hash) const { return (hash >> 24U) & mask_; }
  [[nodiscard]] std::size_t next(std::size_t at) const { return (at + 1) & mask_; }

  void make_empty(std::size_t bucket_count) {
    for (Bucket& bucket : buckets_) bucket.tags = 0;
    if (bucket_count > buckets_.capacity()) buckets_.clear();
    reserve_for_random_access(buckets_, bucket_count);
    buckets_.resize(bucket_count);
    mask_ = bucket_count - 1;
  }

  std::vector<Bucket> buckets_;
  std::size_t mask_ = 0;
};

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
