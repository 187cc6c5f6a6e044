#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/plan/estimate.h"
#include "shardsim/plan/pool_plan.h"
#include "shardsim/report/page.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

struct PlannedPool {
  PoolConfig config;
  PoolPlan plan;
};

struct PlanReport {
  std::string scenario;
  World world;
  EmbeddingsConfig config;
  std::vector<TableSummary> tables;  ///< As rank 0 of a run would publish them.
  PlanEstimate estimate;
  std::vector<PlannedPool> pools;
};

/// Plans a scenario that has passed preflight, and runs nothing.
[[nodiscard]] PlanReport make_plan_report(const Scenario& scenario);

/// The shard map, what the planner chose for each table, and each rank's load.
void add_plan_report(Page& page, const PlanReport& report);

}  // namespace shardsim::sim
