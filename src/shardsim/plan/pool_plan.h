#pragma once

#include <optional>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/plan/routing.h"
#include "shardsim/plan/split_rule.h"

namespace shardsim {

/// One copy of a pool. World rank r holds shard r mod the number of shards.
struct PoolPlan {
  std::vector<Range> shards;
  std::vector<std::optional<DeviceId>> devices;  ///< Nothing: the rank's own.

  /// Requires a row of the pool.
  [[nodiscard]] RowHome home_of(GlobalRow row) const;
};

/// Throws ConfigError, with a key such as "dim", for an illegal config.
[[nodiscard]] PoolPlan plan_pool(const PoolConfig& config, World world,
                                 const SplitRule& rule = SplitRule());

}  // namespace shardsim
