#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::analysis {

struct IdCount {
  std::int64_t id = 0;
  std::int64_t count = 0;
};

/// How often each id occurs, in a hash table with linear probing. Each id also gets an index, in
/// the order in which they were first seen.
class IdCounts {
 public:
  /// Counts each id once more, and gives its index.
  void count(std::span<const std::int64_t> ids, std::vector<std::int64_t>& indices);
  void add(IdCount more);
  /// The ids keep their indices.
  void reset_counts();

  [[nodiscard]] std::int64_t size() const { return count_of(high_counts_); }
  [[nodiscard]] std::vector<IdCount> by_index() const;
  [[nodiscard]] std::vector<IdCount> by_id() const;

 private:
  /// All that counting an id touches, so that it misses the cache at most once.
  struct Slot {
    std::int64_t id = 0;
    std::int32_t index = -1;  ///< Negative if the slot is empty.
    std::uint32_t low_count = 0;
  };

  [[nodiscard]] std::int64_t count_in(const Slot& slot) const;
  [[nodiscard]] Slot& find(std::int64_t id);
  [[nodiscard]] Slot& find_or_insert(std::int64_t id);
  void grow();

  unsigned slot_bits_ = 4;
  std::vector<Slot> slots_ = std::vector<Slot>(std::size_t{1} << slot_bits_);
  std::vector<std::uint32_t> high_counts_;  ///< By index: the upper half of each count.
};

}  // namespace shardsim::analysis
