#pragma once

#include "shardsim/scenario/scenario.h"
#include "tools/plan/plan_report.h"

namespace shardsim::sim {

/// Plans a scenario that has passed preflight.
[[nodiscard]] PlanReport plan_scenario(const Scenario& scenario);

/// The plan to draw a run's shards with. A target makes its own, so then it has only the world and
/// the config.
[[nodiscard]] PlanReport plan_behind(const Verdict& verdict, const Scenario& scenario);

}  // namespace shardsim::sim
