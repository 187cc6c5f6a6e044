#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim {

struct SlotSplit {
  std::int64_t zch_size = 0;
  std::vector<Range> slots;  ///< One range per row shard.
};

/// How a table is cut where its config gives no explicit sizes. Derive from it to try another rule.
class SplitRule {
 public:
  virtual ~SplitRule() = default;

  /// Blocks of ceil(row_count / shard_count) rows, so trailing shards may be short or empty: 9 rows
  /// in 4 shards are 3, 3, 3 and 0.
  [[nodiscard]] virtual std::vector<Range> split_rows(std::int64_t row_count,
                                                      std::int32_t shard_count) const;

  /// Equal blocks of the least multiple of 4 that divides `column_count` and reaches
  /// `min_partition`; one block if there is none.
  [[nodiscard]] virtual std::vector<Range> split_columns(std::int64_t column_count,
                                                         std::int64_t min_partition) const;

  /// A shard that ends at row e ends at slot floor(zch_size × e / row_count), so none is lost.
  [[nodiscard]] virtual SlotSplit split_slots(std::int64_t zch_size, std::int64_t row_count,
                                              std::span<const Range> row_shards) const;
};

}  // namespace shardsim
