#include <ostream>

#include "shardsim/cli/commands.h"
#include "shardsim/cli/console.h"
#include "shardsim/cli/reporting_files.h"
#include "shardsim/cli/scenario_flags.h"
#include "shardsim/io/reshard.h"
#include "shardsim/plan/planner.h"
#include "shardsim/report/reshard_report.h"

namespace shardsim::cli {
namespace {

constexpr std::uint64_t kDefaultWholeGib = 8;

sim::Scenario reshard_target(const Arguments& arguments, const Console& console) {
  Arguments renamed = arguments;
  renamed.add("SCENARIO", arguments.all("--to").front());
  sim::Scenario scenario = scenario_from(renamed, console);
  if (const auto worlds = arguments.text("--world")) {
    const std::vector<std::int32_t> sizes = parse_world_sizes(*worlds);
    if (sizes.size() > 1) throw InputError("reshard takes a single world size", "Choose one.");
    scenario = sim::with_world(scenario, sizes.front());
  }
  if (scenario.world_size == 1) scenario.embeddings = unsharded(scenario.embeddings);
  // No step is run, so neither a change of plan halfway nor a batch's rank matters.
  scenario.checkpoint.reset();
  for (std::size_t i = 0; i < scenario.batches.size(); ++i) {
    scenario.batches[i].rank = 0;
    scenario.batches[i].step = static_cast<std::int64_t>(i);
  }
  sim::preflight(scenario);
  return scenario;
}

ExitStatus execute_reshard(const Arguments& arguments, Console& console) {
  if (!arguments.has("--out") && !arguments.has("--dry-run")) {
    throw InputError("reshard needs --out or --dry-run",
                     "Name the new checkpoint's directory, or only count what would change.");
  }
  const std::uint64_t whole_gib =
      arguments.number("--whole-gib", 0, 1U << 30U).value_or(kDefaultWholeGib);
  sim::ReshardReport report{.target = reshard_target(arguments, console)};
  const EmbeddingsConfig config = sim::embeddings_of(report.target);
  report.plan = make_plan(config, sim::world_of(report.target));
  report.options = {arguments.text("--out"), report.target.world_size == 1
                                                 ? static_cast<std::int64_t>(whole_gib << 30U)
                                                 : 0};
  {
    ReportingFiles files(console);
    report.result = reshard_checkpoint(files, arguments.all("DIR").front(), config, report.plan,
                                       report.options);
  }
  if (arguments.has("--json")) {
    console.out << sim::reshard_json(report);
  } else {
    sim::Page page(console.out_style);
    sim::add_reshard_report(page, report);
    console.out << page.text();
  }
  return ExitStatus::Held;
}

}  // namespace

Command reshard_command() {
  return {.name = "reshard",
          .summary = "Rewrite a checkpoint for another plan or world size",
          .flags = {file_flag(FileRole::LoadedCheckpoint,
                              {"DIR", "", "A checkpoint's directory", Occurs::Required}),
                    file_flag(FileRole::Input,
                              {"--to", "SCENARIO", "The scenario that gives the new plan",
                               Occurs::Required}),
                    {"--world", "N", "The new world size; 1 gives one unsharded file for serving"},
                    {"--seed", "N",
                     "The seed that the checkpoint was saved with, if not the scenario's"},
                    set_flag(),
                    file_flag(FileRole::SavedCheckpoint,
                              {"--out", "DIR",
                               "Write the new checkpoint here; it may be the same directory"}),
                    {"--dry-run",
                     "",
                     "Only count what would be lost or converted",
                     Occurs::Optional,
                     {"--out"}},
                    {"--whole-gib", "N", "On one rank, write tables of up to N GiB whole (8)"}},
          .execute = execute_reshard};
}

}  // namespace shardsim::cli
