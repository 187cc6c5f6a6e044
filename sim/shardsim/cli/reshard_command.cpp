#include <fmt/core.h>

#include <ostream>

#include "shardsim/cli/commands.h"
#include "shardsim/cli/console.h"
#include "shardsim/cli/reporting_files.h"
#include "shardsim/cli/scenario_flags.h"
#include "shardsim/io/reshard.h"
#include "shardsim/plan/planner.h"
#include "shardsim/report/json.h"
#include "shardsim/report/text.h"

namespace shardsim::cli {
namespace {

constexpr std::uint64_t kDefaultWholeGib = 8;

struct ReshardReport {
  sim::Scenario target;
  ShardingPlan plan;
  ReshardOptions options;
  ReshardResult result;

  [[nodiscard]] const std::string& table_name(std::size_t table) const {
    return target.embeddings.tables[table].name;
  }
};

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

std::vector<std::string> reshard_warnings(const ReshardReport& report) {
  std::vector<std::string> warnings;
  for (std::size_t table = 0; table < report.result.tables.size(); ++table) {
    const ReshardedTable& outcome = report.result.tables[table];
    for (std::string& warning : warnings_of(report.table_name(table), outcome.conversion)) {
      warnings.push_back(std::move(warning));
    }
    if (outcome.whole || report.target.world_size > 1) continue;
    warnings.push_back(
        fmt::format("table {:?} is larger than --whole-gib, so it stays sparse: the file has only "
                    "the rows that "
                    "were touched, and their numbers",
                    report.table_name(table)));
  }
  return warnings;
}

std::string json_strings(std::vector<std::string> texts) {
  for (std::string& text : texts) text = sim::json_string(text);
  return "[" + sim::joined(texts, ",") + "]";
}

std::string reshard_json(const ReshardReport& report) {
  std::vector<std::string> tables;
  for (std::size_t table = 0; table < report.result.tables.size(); ++table) {
    const Conversion& counts = report.result.tables[table].conversion;
    tables.push_back(fmt::format(
        R"({{"name":{},"sharding_type":"{}","whole":{},"moved_residents":{},"dropped_residents":{},)"
        R"("reset_rows":{},"moved_history_ids":{},"blended_states":{},"averaged_rows":{}}})",
        sim::json_string(report.table_name(table)),
        name_of(report.plan.tables[table].sharding_type), report.result.tables[table].whole,
        counts.moved_residents, counts.dropped_residents, counts.reset_rows,
        counts.moved_history_ids, counts.blended_states, counts.averaged_rows));
  }
  return fmt::format(
      R"({{"format":{},"ok":true,"dry_run":{},"saved_world_size":{},"world_size":{},"step":{},)"
      R"("sample":{},"files":{},"tables":[{}],"warnings":{}}})"
      "\n",
      sim::kJsonFormat, !report.options.destination, report.result.saved_world_size,
      report.target.world_size, report.result.position.step, report.result.position.sample,
      json_strings(report.result.files), sim::joined(tables, ","),
      json_strings(reshard_warnings(report)));
}

void add_reshard_report(sim::Page& page, const ReshardReport& report) {
  const ReshardResult& result = report.result;
  page.heading("Reshard", fmt::format("from {} to {}, at step {}",
                                      sim::counted(result.saved_world_size, "rank"),
                                      report.target.world_size, result.position.step));
  std::vector<sim::TextRow> rows{
      sim::title_row({"table", "sharding", "rows", "ids moved", "ids dropped"}, 3)};
  for (std::size_t table = 0; table < result.tables.size(); ++table) {
    const Conversion& counts = result.tables[table].conversion;
    rows.push_back({{{report.table_name(table)},
                     {std::string(name_of(report.plan.tables[table].sharding_type))},
                     {result.tables[table].whole ? "all" : "touched"},
                     sim::figure(sim::with_commas(counts.moved_residents)),
                     sim::figure(sim::with_commas(counts.dropped_residents))}});
  }
  page.table(rows);
  page.blank_line();
  for (const std::string& warning : reshard_warnings(report)) {
    page.paragraph({"warning: ", sim::Tone::Caution}, {warning}, 0);
  }
  const auto& destination = report.options.destination;
  page.line({{destination ? fmt::format("Wrote {} and a manifest to {}",
                                        sim::counted(count_of(result.files), "file"), *destination)
                          : "Dry run: nothing was written."}});
}

ExitStatus execute_reshard(const Arguments& arguments, Console& console) {
  if (!arguments.has("--out") && !arguments.has("--dry-run")) {
    throw InputError("reshard needs --out or --dry-run",
                     "Name the new checkpoint's directory, or only count what would change.");
  }
  const std::uint64_t whole_gib =
      arguments.number("--whole-gib", 0, 1U << 30U).value_or(kDefaultWholeGib);
  ReshardReport report{.target = reshard_target(arguments, console)};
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
    console.out << reshard_json(report);
  } else {
    sim::Page page(console.out_style);
    add_reshard_report(page, report);
    console.out << page.text();
  }
  return ExitStatus::Held;
}

}  // namespace

Command reshard_command() {
  return {.name = "reshard",
          .summary = "Rewrite a checkpoint for another plan or world size",
          .flags = {{"DIR", "", "A checkpoint's directory", Occurs::Required},
                    {"--to", "SCENARIO", "The scenario that gives the new plan", Occurs::Required},
                    {"--world", "N", "The new world size; 1 gives one unsharded file for serving"},
                    {"--seed", "N",
                     "The seed that the checkpoint was saved with, if not the scenario's"},
                    set_flag(),
                    {"--out", "DIR", "Write the new checkpoint here; it may be the same directory"},
                    {"--dry-run",
                     "",
                     "Only count what would be lost or converted",
                     Occurs::Optional,
                     {"--out"}},
                    {"--whole-gib", "N", "On one rank, write tables of up to N GiB whole (8)"}},
          .execute = execute_reshard};
}

}  // namespace shardsim::cli
