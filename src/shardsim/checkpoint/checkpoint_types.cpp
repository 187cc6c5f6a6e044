#include "shardsim/checkpoint/checkpoint_types.h"

#include <fmt/core.h>

namespace shardsim {

Conversion& Conversion::operator+=(const Conversion& other) {
  moved_residents += other.moved_residents;
  dropped_residents += other.dropped_residents;
  reset_rows += other.reset_rows;
  moved_history_ids += other.moved_history_ids;
  blended_states += other.blended_states;
  averaged_rows += other.averaged_rows;
  return *this;
}

std::vector<std::string> warnings_of(const std::string& table, const Conversion& conversion) {
  std::vector<std::string> warnings;
  const auto warn = [&](std::int64_t count, const std::string& change) {
    if (count > 0) warnings.push_back(fmt::format("table {:?}: {}: {}", table, change, count));
  };
  const std::int64_t residents = conversion.moved_residents + conversion.dropped_residents;
  warn(conversion.dropped_residents,
       fmt::format("resident ids, of {}, that do not fit their new shard and lose their embedding",
                   residents));
  warn(conversion.moved_residents, "resident ids that move to new slots with their embedding");
  warn(conversion.reset_rows, "rows shared by ids without a slot that start afresh");
  warn(conversion.moved_history_ids, "ids awaiting an eviction round that move to new shards");
  warn(conversion.blended_states, "row-wise optimizer values converted from other column blocks");
  warn(conversion.averaged_rows, "rows averaged over the saved 2D replicas");
  return warnings;
}

}  // namespace shardsim
