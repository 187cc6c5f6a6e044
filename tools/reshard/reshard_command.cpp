#include <fmt/core.h>

#include "shardsim/checkpoint/reshard.h"
#include "shardsim/plan/planner.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/reporting_files.h"
#include "tools/cli/scenario_flags.h"
#include "tools/reshard/reshard_report.h"
#include "tools/reshard/torch_checkpoint.h"

namespace shardsim::cli {
namespace {

constexpr std::uint64_t kDefaultWholeGib = 8;

bool has_mch(const TableConfig& table) {
  return table.managed_collision && table.managed_collision->kind == CollisionKind::Mch;
}

// TorchRec loads an MCH table only if it was saved with one row shard for each rank.
void require_loadable_by_torchrec(const sim::ReshardReport& report) {
  const std::vector<TableConfig>& tables = report.target.embeddings.tables;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (!has_mch(tables[i]) || report.plan.tables[i].row_shard_count == report.plan.group.size) {
      continue;
    }
    throw InputError(
        fmt::format("TorchRec cannot load table {:?} unless its rows are split over all {} ranks",
                    tables[i].name, report.plan.group.size),
        R"(Set its sharding_type to "row_wise", and leave out its ranks.)",
        sim::location_of(report.target, fmt::format("tables[{}].sharding_type", i)));
  }
}

sim::Scenario reshard_target(const Arguments& arguments, sim::ReshardOutput output,
                             const Console& console) {
  Arguments renamed = arguments;
  renamed.add("SCENARIO", arguments.all("--to").front());
  sim::Scenario scenario = scenario_from(renamed, console);
  if (const auto worlds = arguments.text("--world")) {
    const std::vector<std::int32_t> sizes = parse_world_sizes(*worlds);
    if (sizes.size() > 1) throw InputError("reshard takes a single world size", "Choose one.");
    scenario = sim::with_world(scenario, sizes.front());
  }
  if (output == sim::ReshardOutput::Serving) scenario = sim::with_world(scenario, 1);
  for (const TableConfig& table : scenario.embeddings.tables) {
    if (output != sim::ReshardOutput::Torch || !table.managed_collision) continue;
    scenario.preferred_sharding_types[table.name] = {ShardingType::RowWise};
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
  const bool is_for_serving = arguments.has("--serving");
  if (!arguments.has("--out") && !arguments.has("--dry-run") && !is_for_serving) {
    throw InputError("reshard needs --out or --dry-run, or --serving",
                     "Name the new checkpoint's directory, or only count what would change.");
  }
  const std::uint64_t whole_gib =
      arguments.number("--whole-gib", 0, 1U << 30U).value_or(kDefaultWholeGib);
  const std::string source = arguments.all("DIR").front();
  sim::ReshardReport report;
  if (is_torch_checkpoint(source)) report.output = sim::ReshardOutput::Torch;
  if (is_for_serving) report.output = sim::ReshardOutput::Serving;
  report.target = reshard_target(arguments, report.output, console);
  const EmbeddingsConfig config = sim::embeddings_of(report.target);
  report.plan = make_plan(config, sim::world_of(report.target));
  report.options = {
      arguments.text(is_for_serving ? "--serving" : "--out"),
      report.target.world_size == 1 ? static_cast<std::int64_t>(whole_gib << 30U) : 0};
  if (report.output == sim::ReshardOutput::Native) {
    ReportingFiles files(console);
    report.result = reshard_checkpoint(files, source, config, report.plan, report.options);
  } else {
    require_loadable_by_torchrec(report);
    reshard_through_torch(source, report, console);
  }
  print_result(
      arguments, console, [&] { return sim::reshard_json(report); },
      [&](sim::Page& page) { sim::add_reshard_report(page, report); });
  return ExitStatus::Held;
}

}  // namespace

Command reshard_command() {
  return {
      .name = "reshard",
      .summary = "Rewrite a checkpoint for another plan or world size",
      .flags =
          {file_flag(
               FileRole::LoadedCheckpoint,
               {"DIR", "", "A checkpoint's directory: ours, or torch.distributed.checkpoint's",
                Occurs::Required}),
           file_flag(FileRole::Input, {"--to", "SCENARIO", "The scenario that gives the new plan",
                                       Occurs::Required}),
           {"--world", "N", "The new world size; 1 leaves every table in one piece"},
           {"--seed", "N", "The seed that the checkpoint was saved with, if not the scenario's"},
           set_flag(),
           file_flag(FileRole::SavedCheckpoint,
                     {"--out", "DIR",
                      "Write the new checkpoint here, in the same format; ours may stay in DIR"}),
           {"--dry-run",
            "",
            "Only count what would be lost or converted",
            Occurs::Optional,
            {"--out"}},
           file_flag(FileRole::Output,
                     {"--serving",
                      "FILE",
                      "Write the unsharded TorchRec model's state dict, as safetensors",
                      Occurs::Optional,
                      {"--world", "--out", "--dry-run"}}),
           {"--whole-gib", "N", "On one rank, write tables of up to N GiB whole (8)"}},
      .examples = {{"Count what a move to six ranks would change",
                    "reshard saved --to model.toml --world 6 --dry-run"},
                   {"Write one unsharded file for serving",
                    "reshard saved --to model.toml --world 1 --out serving"}},
      .memory_remedy = "Memory follows the rows of one shard: use a larger --world.",
      .execute = execute_reshard};
}

}  // namespace shardsim::cli
