#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <ostream>

#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/output_file.h"
#include "tools/cli/output_guard.h"
#include "tools/cli/scenario_flags.h"
#include "tools/repro/known_bugs.h"

namespace shardsim::cli {
namespace {

std::vector<sim::KnownBug> chosen_bugs(const Arguments& arguments) {
  std::vector<sim::KnownBug> known = all_known_bugs();
  if (arguments.has("--all") || arguments.has("--list")) return known;
  if (!arguments.has("BUG")) {
    throw InputError("no bug was named", "Name some, or give --all; --list shows them.");
  }
  std::vector<std::string> ids(known.size());
  std::ranges::transform(known, ids.begin(), &sim::KnownBug::id);
  std::vector<sim::KnownBug> chosen;
  for (const std::string& id : arguments.all("BUG")) {
    require_choice("bug", id, ids);
    chosen.push_back(*std::ranges::find(known, id, &sim::KnownBug::id));
  }
  return chosen;
}

std::vector<sim::Reproduction> reproduce_each(const std::vector<sim::KnownBug>& bugs,
                                              sim::ComputeDevice device, Console& console) {
  sim::require_device(device);
  Progress progress(console);
  std::vector<sim::Reproduction> reproductions;
  for (const sim::KnownBug& bug : bugs) {
    progress.update([&] {
      return fmt::format("bug {} of {}: {}", reproductions.size() + 1, bugs.size(), bug.id);
    });
    reproductions.push_back(bug.form == sim::BugForm::Program ? reproduce_program(bug, console)
                                                              : reproduce(bug, device));
  }
  return reproductions;
}

ExitStatus execute_repro(const Arguments& arguments, Console& console) {
  const std::vector<sim::KnownBug> bugs = chosen_bugs(arguments);
  const bool json = arguments.has("--json");
  sim::Page page(console.out_style);
  if (arguments.has("--list")) {
    sim::add_bug_list(page, bugs);
    console.out << (json ? json_line(sim::bug_list_json(bugs)) + "\n" : page.text());
    return ExitStatus::Held;
  }

  for (const char* folder : {"bugs", "programs"}) {
    for (const auto& fixture :
         std::filesystem::recursive_directory_iterator(fixtures_folder(folder))) {
      protect_data(arguments, {fixture.path()});
    }
  }
  OutputFile junit(arguments, "--junit");
  const std::vector<sim::Reproduction> reproductions =
      reproduce_each(bugs, device_from(arguments), console);
  junit.write(sim::repro_junit(reproductions, console.program));
  const bool is_survey = arguments.has("--all");
  if (is_survey) sim::add_repro_table(page, reproductions);
  for (const sim::Reproduction& reproduction : reproductions) {
    if (!is_survey || (!reproduction.ok() && reproduction.skipped.empty()))
      sim::add_story(page, reproduction, console.program);
  }
  const sim::Judgement judgement = sim::judgement_of(reproductions, !is_survey);
  sim::add_repro_verdict(page, reproductions, judgement);
  console.out << (json ? json_line(sim::repro_json(reproductions, judgement)) + "\n" : page.text());
  return exit_status_of(judgement);
}

}  // namespace

Command repro_command() {
  return {.name = "repro",
          .summary = "Reproduce a known bug: caught with its fault, and clean without",
          .flags = {{"BUG", "", "The ids of the bugs", Occurs::Repeated},
                    {"--all", "", "Reproduce every known bug", Occurs::Optional, {"BUG"}},
                    device_flag(),
                    junit_flag(),
                    {"--list",
                     "",
                     "List the known bugs",
                     Occurs::Optional,
                     {"BUG", "--all", "--device", "--junit"}}},
          .examples = {{"See a real bug caught, and the same run pass without it",
                        "repro mch-global-size-from-local"},
                       {"List the known bugs", "repro --list"}},
          .execute = execute_repro};
}

}  // namespace shardsim::cli
