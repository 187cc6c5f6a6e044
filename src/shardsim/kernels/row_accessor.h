#pragma once

#include <cstdint>

#include "shardsim/core/index.h"
#include "shardsim/core/random.h"

// What a kernel sees of a store. It is plain data that owns nothing, so a launch can take it by
// value on any device. A *row* is a position in the shard, and a *slot* is one in memory.
namespace shardsim {

struct RowSlot {
  std::int64_t row = kNoRow;
  std::int64_t slot = kNoRow;
};

/// An open-addressed map from row to slot, probed linearly. It has 2^bits entries, not all in use.
struct RowIndexView {
  const RowSlot* entries = nullptr;
  std::uint32_t bits = 0;

  /// The entry that holds `row`, or the free one where it belongs.
  [[nodiscard]] constexpr std::uint64_t position_of(std::int64_t row) const {
    const std::uint64_t mask = (std::uint64_t{1} << bits) - 1;
    // The fold keeps rows with a large common stride from piling up.
    std::uint64_t hash = static_cast<std::uint64_t>(row) * 0x9e3779b97f4a7c15;
    hash = (hash ^ (hash >> 32U)) * 0xd1342543de82ef95;
    std::uint64_t position = hash >> (64 - bits);
    while (entries[position].row != row && entries[position].row != kNoRow) {
      position = (position + 1) & mask;
    }
    return position;
  }
};

struct RowAccessor {
  RowIndexView index;       ///< Without entries, every row is its own slot.
  void* weights = nullptr;  ///< `width` per slot: fp16 bit patterns if `fp16`, otherwise floats.
  float* momentum1 = nullptr;
  float* exp_avg_sq = nullptr;
  std::int64_t row_count = 0;
  std::int64_t slot_count = 0;  ///< That there is memory for.
  std::int64_t width = 0;
  std::int64_t momentum1_width = 0;
  std::int64_t exp_avg_sq_width = 0;
  bool fp16 = false;

  // Stochastic rounding draws by position in the whole table.
  Random rounding{0};
  std::int64_t first_row = 0;
  std::int64_t first_column = 0;

  const char* table_name = nullptr;  ///< The host's, for a GPU's kernels to report.

  [[nodiscard]] constexpr bool indexed() const { return index.entries != nullptr; }

  /// kNoRow for kNoRow, and for a row that is not held.
  [[nodiscard]] constexpr std::int64_t slot_of(std::int64_t row) const {
    return indexed() ? index.entries[index.position_of(row)].slot : row;
  }

  /// `Weight` is std::uint16_t if `fp16`, and otherwise float.
  template <typename Weight>
  [[nodiscard]] constexpr Weight* weights_at(std::int64_t slot) const {
    return static_cast<Weight*>(weights) + slot * width;
  }
  [[nodiscard]] constexpr float* momentum1_at(std::int64_t slot) const {
    return momentum1 + slot * momentum1_width;
  }
  [[nodiscard]] constexpr float* exp_avg_sq_at(std::int64_t slot) const {
    return exp_avg_sq + slot * exp_avg_sq_width;
  }

  /// The parent of the draws that round `row` in a step; they are below it by global column.
  [[nodiscard]] constexpr Random rounding_of(std::int64_t step_number, std::int64_t row) const {
    return rounding.at(step_number).at(first_row + row);
  }
};

}  // namespace shardsim
