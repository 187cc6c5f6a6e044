#pragma once

#include <vector>

#include "shardsim/plan/partition.h"

namespace shardsim::planning {

/// One option for each table, and where they go.
struct Proposal {
  std::vector<const Option*> chosen;
  Partition partition;
};

/// The best-rated proposal found from each table's options, which may still exceed the limits.
[[nodiscard]] Proposal search(const std::vector<std::vector<Option>>& options, World group,
                              const MemoryLimits& limits);

}  // namespace shardsim::planning
