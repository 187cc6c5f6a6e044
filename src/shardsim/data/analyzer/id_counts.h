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
  /// Gives each id's index, and counts none.
  void index(std::span<const std::int64_t> ids, std::vector<std::uint32_t>& indices);
  /// Counts each id once more, and gives its index.
  void count(std::span<const std::int64_t> ids, std::vector<std::uint32_t>& indices);
  void add(IdCount more);
  void add_by_index(std::uint32_t index, std::int64_t count) { counts_[index] += count; }
  /// The ids keep their indices.
  void reset_counts();

  [[nodiscard]] std::int64_t size() const { return count_of(counts_); }
  [[nodiscard]] std::vector<IdCount> by_index() const;
  /// Without the ids that have an index but were never counted.
  [[nodiscard]] std::vector<IdCount> by_id() const;

 private:
  struct Slot {
    std::int64_t id = 0;
    std::int32_t index = -1;  ///< Negative if the slot is empty.
  };

  [[nodiscard]] Slot& find(std::int64_t id);
  [[nodiscard]] std::int32_t find_or_insert(std::int64_t id);
  void grow();

  unsigned slot_bits_ = 4;
  std::vector<Slot> slots_ = std::vector<Slot>(std::size_t{1} << slot_bits_);
  std::vector<std::int64_t> counts_;  ///< By index, which keeps those of common ids together.
};

}  // namespace shardsim::analysis
