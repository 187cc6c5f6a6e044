#include <fmt/core.h>

#include "shardsim/core/text.h"
#include "shardsim/readers/line_reader.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/scenario/limits.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/output_file.h"
#include "tools/cli/output_guard.h"
#include "tools/cli/scenario_flags.h"
#include "tools/plan/plan_report.h"
#include "tools/torchrec/printed_plan_report.h"

namespace shardsim::cli {
namespace {

/// A file is read once, as it may be a pipe, and a log may be far longer than any scenario.
struct PlanFile {
  PlanFile(const std::string& path, Console& console) {
    sim::LineReader lines(path);
    std::int64_t number = 0;
    Progress progress(console);
    for (std::string line; lines.next(line);) {
      progress.update([&] { return "reading: " + shardsim::counted(number, "line"); });
      rows.add_line(line, ++number);
      has_scenario_keys = has_scenario_keys || trim_blanks(line).starts_with("[[tables]]");
      is_whole = is_whole && text.size() + line.size() < sim::kMaxScenarioBytes;
      if (is_whole) text.append(line).push_back('\n');
    }
  }

  /// A scenario may quote a printed plan in its comments.
  [[nodiscard]] bool is_printed() const { return !rows.is_empty() && !has_scenario_keys; }

  sim::targets::PrintedRows rows;
  std::string text;
  bool is_whole = true;
  bool has_scenario_keys = false;
};

sim::Scenario scenario_in(const PlanFile& file, const std::string& path,
                          const Arguments& arguments) {
  const std::string hint = "For a plan of TorchRec's, paste all that print(plan) prints.";
  if (!file.is_whole) {
    throw InputError("this is too long for a scenario, and has no printed plan", hint,
                     {escape_controls(path)});
  }
  std::vector<std::string> settings = arguments.all("--set");
  if (const auto size = arguments.number("--ranks-per-host", 1, sim::kMaxWorldSize)) {
    settings.push_back(fmt::format("local_world_size={}", *size));
  }
  try {
    return sim::parse_scenario(file.text, path, settings);
  } catch (const InputError& error) {
    if (file.text.find("tables") != std::string::npos ||
        file.text.find("pools") != std::string::npos || error.remedy().starts_with("Give it to"))
      throw;
    throw InputError(error.cause(), error.remedy() + "\n" + hint, error.location());
  }
}

ExitStatus show_printed_plan(const PlanFile& file, const std::string& path,
                             const Arguments& arguments, Console& console) {
  if (arguments.has("--set")) {
    throw InputError("--set changes a scenario, but this is a printed plan",
                     "Leave it out. --ranks-per-host gives the size of a host.",
                     {escape_controls(path)});
  }
  sim::targets::PrintedWorld world;
  if (const auto text = arguments.text("--world")) world.size = parse_world_sizes(*text).front();
  if (const auto size = arguments.number("--ranks-per-host", 1, sim::kMaxWorldSize)) {
    world.local_size = static_cast<std::int32_t>(*size);
  }
  const sim::targets::PrintedPlan plan = make_printed_plan(file.rows, path, world);
  if (OutputFile html(arguments, "--html"); html)
    html.write(sim::printed_plan_html(plan, console.program));
  print_result(
      arguments, console, [&] { return sim::printed_plan_json(plan); },
      [&](sim::Page& page) { sim::add_printed_plan_report(page, plan); });
  return exit_status_of(plan.judgement());
}

ExitStatus execute_plan(const Arguments& arguments, Console& console) {
  const std::optional<std::string> worlds = arguments.text("--world");
  if (worlds && parse_world_sizes(*worlds).size() > 1) {
    throw InputError("plan takes a single world size",
                     "Choose one, or check many with `run --metadata-only`.");
  }
  if (const auto per_host = arguments.number("--ranks-per-host", 1, sim::kMaxWorldSize);
      worlds && per_host &&
      parse_world_sizes(*worlds).front() % static_cast<std::int32_t>(*per_host) != 0) {
    throw InputError(fmt::format("{} ranks do not fill hosts of {}", *worlds, *per_host),
                     "Give --ranks-per-host a divisor of --world.");
  }
  const std::string path = arguments.all("SCENARIO").front();
  const PlanFile file(path, console);
  if (file.is_printed()) return show_printed_plan(file, path, arguments, console);
  const sim::Scenario scenario = scenario_in(file, path, arguments);
  const std::int32_t world_size = preflight_worlds(arguments, scenario).front();
  protect_data(arguments, scenario.data.paths);
  OutputFile html(arguments, "--html");
  const sim::PlanReport report = sim::plan_scenario(sim::with_world(scenario, world_size));
  if (html) html.write(sim::plan_html(report));
  print_result(
      arguments, console, [&] { return sim::plan_json(report); },
      [&](sim::Page& page) { sim::add_plan_report(page, report); });
  return ExitStatus::Held;
}

}  // namespace

Command plan_command() {
  return {
      .name = "plan",
      .summary = "Show where each shard goes, with estimates of memory and time",
      .flags = {file_flag(FileRole::Input,
                          {"SCENARIO", "", "A scenario, or a log with a plan that TorchRec printed",
                           Occurs::Required}),
                {"--world", "N", "The world size"},
                {"--ranks-per-host", "N", "The size of a host"},
                set_flag(),
                html_flag()},
      .examples = {{"See where the shards go on 16 ranks", "plan model.toml --world 16"},
                   {"Draw the plan as a page", "plan model.toml --world 16 --html plan.html"},
                   {"Try another sharding, and get the plan as JSON",
                    "plan model.toml --set 'tables.*.sharding_type=row_wise' --json"}},
      .memory_remedy = "Use fewer ranks or fewer tables, or give a shorter log.",
      .execute = execute_plan};
}

}  // namespace shardsim::cli
