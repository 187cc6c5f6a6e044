#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "shardsim/report/html/scene.h"
#include "shardsim/report/run_report.h"
#include "tools/plan/plan_report.h"
#include "tools/torchrec/printed_plan.h"

// A "world", as the page's scripts read it: all that is drawn for one number of ranks.
namespace shardsim::sim::html {

using Data = nlohmann::json;

/// The verdict, with so many of its findings and of its warnings at most.
[[nodiscard]] Data verdict_data(const WorldReport& world, std::int64_t most_findings,
                                std::string_view program);
/// Adds the shards that the ranks published, and the planner's estimates where they apply.
void add_published_shards(const Verdict& verdict, const Scenario& scenario, Data& world);
/// Requires the verdict and the shards.
void add_scene(const Scene& scene, const Verdict& verdict, Data& world);

[[nodiscard]] Data plan_data(const PlanReport& report);
[[nodiscard]] Data printed_plan_data(const targets::PrintedPlan& plan, const std::string& replay);

}  // namespace shardsim::sim::html
