#pragma once

#include "shardsim/core/config.h"
#include "shardsim/plan/plan.h"
#include "shardsim/plan/split_rule.h"

namespace shardsim {

/// Validates the config, then chooses what it leaves open (sharding types and ranks) so that the
/// busiest rank is as quick as can be found within the topology's memory. The result depends on the
/// arguments alone, so each rank plans for itself. Throws ConfigError if nothing fits.
[[nodiscard]] ShardingPlan make_plan(const EmbeddingsConfig& config, World world,
                                     const SplitRule& rule = SplitRule());

}  // namespace shardsim
