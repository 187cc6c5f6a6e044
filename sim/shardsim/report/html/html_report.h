#pragma once

#include <string>
#include <string_view>

#include "shardsim/report/run_report.h"
#include "tools/plan/plan_report.h"

// The pages of --html. Each holds its data as JSON, which the scripts in assets/ draw, and the
// terminal's report for a viewer that runs no script. Replay commands start with `program`.
namespace shardsim::sim {

struct FuzzReport;
namespace fuzz {
struct CampaignOptions;
}
namespace targets {
struct PrintedPlan;
}
namespace tuning {
struct Tuning;
}

/// Runs a few of the worlds again for their timelines, with `options`, and saves nothing.
[[nodiscard]] std::string run_html(const RunReport& report, const Scenario& scenario,
                                   const RunOptions& options, std::string_view program);
[[nodiscard]] std::string plan_html(const PlanReport& report);
[[nodiscard]] std::string printed_plan_html(const targets::PrintedPlan& plan,
                                            std::string_view program);
/// Runs each shrunk failure again, in a worker.
[[nodiscard]] std::string fuzz_html(const FuzzReport& report, const fuzz::CampaignOptions& options,
                                    std::string_view program);
[[nodiscard]] std::string tuning_html(const tuning::Tuning& tuning);

}  // namespace shardsim::sim
