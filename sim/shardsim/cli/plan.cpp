#include <ostream>

#include "shardsim/cli/commands.h"
#include "shardsim/cli/console.h"
#include "shardsim/cli/scenario_flags.h"
#include "shardsim/report/json.h"
#include "shardsim/report/plan_report.h"

namespace shardsim::cli {
namespace {

ExitStatus execute_plan(const Arguments& arguments, Console& console) {
  const std::optional<std::string> worlds = arguments.text("--world");
  if (worlds && parse_world_sizes(*worlds).size() > 1) {
    throw InputError("plan takes a single world size",
                     "Choose one, or check many with `run --metadata-only`.");
  }
  const sim::Scenario scenario = scenario_from(arguments, console);
  const std::int32_t world_size = preflight_worlds(arguments, scenario).front();
  const sim::PlanReport report = sim::make_plan_report(sim::with_world(scenario, world_size));
  if (arguments.has("--json")) {
    console.out << sim::plan_json(report);
  } else {
    sim::Page page(console.out_style);
    sim::add_plan_report(page, report);
    console.out << page.text();
  }
  return ExitStatus::Held;
}

}  // namespace

Command plan_command() {
  return {.name = "plan",
          .summary = "Show where each shard goes, with estimates of memory and time",
          .flags = {scenario_flag(), {"--world", "N", "The world size"}, set_flag()},
          .examples = {"fixtures/scenarios/dlrm-v2.toml --world 16",
                       "model.toml --set tables.item.sharding_type=column_wise --json"},
          .execute = execute_plan};
}

}  // namespace shardsim::cli
