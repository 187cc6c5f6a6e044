#include "shardsim/plan/split_rule.h"

#include <algorithm>

#include "shardsim/plan/arithmetic.h"

namespace shardsim {

std::vector<Range> SplitRule::split_rows(std::int64_t row_count, std::int32_t shard_count) const {
  const std::int64_t block = divide_rounding_up(row_count, shard_count);
  std::vector<Range> shards(shard_count);
  std::int64_t begin = 0;
  for (Range& shard : shards) {
    shard = {begin, begin + std::min(block, row_count - begin)};
    begin = shard.end;
  }
  return shards;
}

std::vector<Range> SplitRule::split_columns(std::int64_t column_count,
                                            std::int64_t min_partition) const {
  constexpr std::int64_t kAlignment = 4;
  const std::int64_t least_units = divide_rounding_up(min_partition, kAlignment);
  const std::int64_t units = column_count / kAlignment;
  for (std::int64_t unit = std::max<std::int64_t>(least_units, 1); unit <= units / 2; ++unit) {
    const std::int64_t width = unit * kAlignment;
    if (column_count % width != 0) continue;
    std::vector<Range> blocks;
    for (std::int64_t begin = 0; begin < column_count; begin += width) {
      blocks.push_back({begin, begin + width});
    }
    return blocks;
  }
  return {{0, column_count}};
}

SlotSplit SplitRule::split_slots(std::int64_t zch_size, std::int64_t row_count,
                                 std::span<const Range> row_shards) const {
  SlotSplit split{.zch_size = zch_size};
  split.slots.reserve(row_shards.size());
  for (const Range& rows : row_shards) {
    split.slots.push_back(
        {share_of(zch_size, rows.begin, row_count), share_of(zch_size, rows.end, row_count)});
  }
  return split;
}

}  // namespace shardsim
