#pragma once

#include "shardsim/plan/split_rule.h"

// Faulty ways to cut a table.
namespace shardsim::sim {

/// Each rank scales the ZCH size by its own share of the rows, and takes every other rank's part to
/// be the same size. That holds only if the shards are equal.
class SlotsFromLocalSize final : public SplitRule {
 public:
  explicit SlotsFromLocalSize(Rank rank) : rank_(rank) {}

  [[nodiscard]] SlotSplit split_slots(std::int64_t zch_size, std::int64_t row_count,
                                      std::span<const Range> row_shards) const override;

 private:
  Rank rank_;
};

}  // namespace shardsim::sim
