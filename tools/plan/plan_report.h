#pragma once

#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/os/json_values.h"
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

/// The shard map, what the planner chose for each table, and each rank's load.
void add_plan_report(Page& page, const PlanReport& report);
[[nodiscard]] Json plan_json(const PlanReport& report);
[[nodiscard]] std::string plan_html(const PlanReport& report);

/// The planned shards and their estimates, for a page.
[[nodiscard]] Json plan_drawing(const PlanReport& report);
/// The same with the shards that a run's ranks published, and the places of its findings.
[[nodiscard]] Json published_drawing(const Verdict& verdict, const PlanReport& plan);

/// Plans a scenario that has passed preflight.
[[nodiscard]] PlanReport plan_scenario(const Scenario& scenario);

/// The plan to draw a run's shards with. A target makes its own, so then it has only the world and
/// the config.
[[nodiscard]] PlanReport plan_behind(const Verdict& verdict, const Scenario& scenario);

}  // namespace shardsim::sim
