#include "shardsim/bugs/split_rules.h"

namespace shardsim::sim {

SlotSplit SlotsFromLocalSize::split_slots(std::int64_t zch_size, std::int64_t row_count,
                                          std::span<const Range> row_shards) const {
  const Range own_rows = row_shards[rank_ % row_shards.size()];
  const double share = static_cast<double>(own_rows.size()) / static_cast<double>(row_count);
  const auto own_slots = static_cast<std::int64_t>(static_cast<double>(zch_size) * share);
  SlotSplit split{.zch_size = own_slots * count_of(row_shards)};
  for (std::int64_t shard = 0; shard < count_of(row_shards); ++shard) {
    split.slots.push_back({shard * own_slots, (shard + 1) * own_slots});
  }
  return split;
}

}  // namespace shardsim::sim
