#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::collision {

/// A hash map from any 64-bit key to a position, which is never negative. Linear probing in a flat
/// array at most half full makes a lookup about one cache miss, and lets it be prefetched.
class PositionIndex {
 public:
  static constexpr std::int64_t kAbsent = -1;

  /// What it takes once it has grown to hold `count` keys.
  [[nodiscard]] static std::int64_t bytes_for(std::int64_t count) {
    return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::size_t>(2 * count)) *
                                     sizeof(Cell));
  }

  [[nodiscard]] std::int64_t find(std::int64_t key) const { return cells_[probe(key)].position; }

  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(size_); }

  void prefetch(std::int64_t key) const { __builtin_prefetch(&cells_[home_of(key)]); }

  /// Returns the key's position, which is `position` if the key is new.
  std::int64_t insert(std::int64_t key, std::int64_t position) {
    Cell& cell = cells_[probe(key)];
    if (cell.position != kAbsent) return cell.position;
    cell = {key, position};
    if (2 * ++size_ > cells_.size()) grow();
    return position;
  }

  /// Requires a key that is present.
  void erase(std::int64_t key) {
    // Moving later cells back into the hole keeps every probe run unbroken, without tombstones.
    std::size_t hole = probe(key);
    for (std::size_t at = next(hole); cells_[at].position != kAbsent; at = next(at)) {
      const std::size_t mask = cells_.size() - 1;
      if (((at - home_of(cells_[at].key)) & mask) < ((at - hole) & mask)) continue;
      cells_[hole] = cells_[at];
      hole = at;
    }
    cells_[hole] = {};
    --size_;
  }

  /// Keeps room for about as many keys as it held.
  void clear() {
    const std::size_t roomy = std::max(kLeastCellCount, std::bit_ceil(8 * size_));
    cells_.assign(std::min(cells_.size(), roomy), {});
    shift_ = shift_for(cells_.size());
    size_ = 0;
  }

 private:
  struct Cell {
    std::int64_t key = 0;
    std::int64_t position = kAbsent;
  };

  static constexpr std::size_t kLeastCellCount = 8;

  static constexpr int shift_for(std::size_t cell_count) {
    return 64 - std::countr_zero(cell_count);
  }

  [[nodiscard]] std::size_t home_of(std::int64_t key) const {
    // Two rounds, because one multiplication clusters ids that are evenly spaced.
    const std::uint64_t once = static_cast<std::uint64_t>(key) * 0x9e3779b97f4a7c15;
    return ((once ^ (once >> 32U)) * 0xd6e8feb86659fd93) >> shift_;
  }

  [[nodiscard]] std::size_t next(std::size_t at) const { return (at + 1) & (cells_.size() - 1); }

  /// The key's cell, or the empty one where it would go.
  [[nodiscard]] std::size_t probe(std::int64_t key) const {
    std::size_t at = home_of(key);
    while (cells_[at].key != key && cells_[at].position != kAbsent) at = next(at);
    return at;
  }

  void grow() {
    const std::vector<Cell> old = std::exchange(cells_, std::vector<Cell>(2 * cells_.size()));
    shift_ = shift_for(cells_.size());
    for (const Cell& cell : old) {
      if (cell.position != kAbsent) cells_[probe(cell.key)] = cell;
    }
  }

  std::vector<Cell> cells_ = std::vector<Cell>(kLeastCellCount);
  int shift_ = shift_for(kLeastCellCount);
  std::size_t size_ = 0;
};

/// How many keys ahead a loop of lookups prefetches.
inline constexpr std::int64_t kPrefetchDistance = 16;

}  // namespace shardsim::collision
