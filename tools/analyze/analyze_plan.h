#pragma once

#include <string>
#include <vector>

#include "shardsim/scenario/scenario.h"
#include "tools/analyze/analysis_report.h"

// analyze --plan.
namespace shardsim::cli {

/// `overrides` are those that the scenario was loaded with. What could not be measured or planned
/// goes among the report's warnings, because its files are written by then.
void add_plan_advice(sim::AnalysisReport& report, const sim::Scenario& scenario,
                     const std::vector<std::string>& overrides);

}  // namespace shardsim::cli
