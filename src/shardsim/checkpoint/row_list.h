#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::io {

/// Ascending global rows of a shard: all of them, which costs no memory, or just those listed.
struct RowList {
  Range shard;
  std::optional<std::vector<std::int64_t>> listed;

  [[nodiscard]] std::int64_t size() const { return listed ? count_of(*listed) : shard.size(); }

  /// The position in the list of a row of the shard, or kNoRow.
  [[nodiscard]] std::int64_t place_of(std::int64_t row) const {
    if (!listed) return row - shard.begin;
    const auto found = std::ranges::lower_bound(*listed, row);
    return found != listed->end() && *found == row ? found - listed->begin() : kNoRow;
  }

  /// Calls `visit(rows)` on parts whose values, `width` to a row, take about a mebibyte.
  template <typename Visit>
  void for_each_chunk(std::int64_t width, const Visit& visit) const {
    const std::int64_t chunk_size = std::max<std::int64_t>((std::int64_t{1} << 18) / width, 1);
    std::vector<std::int64_t> rows;
    for (std::int64_t first = 0; first < size(); first += count_of(rows)) {
      rows.resize(std::min(chunk_size, size() - first));
      if (listed) {
        std::copy_n(listed->begin() + first, rows.size(), rows.begin());
      } else {
        std::iota(rows.begin(), rows.end(), shard.begin + first);
      }
      visit(rows);
    }
  }
};

}  // namespace shardsim::io
