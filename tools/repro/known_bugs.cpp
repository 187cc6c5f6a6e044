#include "tools/repro/known_bugs.h"

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/bugs/substitutes.h"
#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/text.h"
#include "shardsim/os/format_error.h"
#include "shardsim/os/interruption.h"
#include "shardsim/report/document.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"
#include "tools/analyze/analysis_bugs.h"
#include "tools/analyze/analysis_run.h"
#include "tools/cli/command.h"
#include "tools/launch/launch.h"

namespace shardsim::cli {
namespace {

namespace fs = std::filesystem;

std::string required_text(const toml::table& table, const std::string& key) {
  std::string text = table.at_path(key).value_or(std::string());
  if (text.empty()) throw InputError("\"" + key + "\" is missing", "Give it a string.");
  return text;
}

std::vector<std::string> required_texts(const toml::table& table, const std::string& key) {
  const toml::array* array = table.at_path(key).as_array();
  if (array == nullptr || !array->is_homogeneous(toml::node_type::string)) {
    throw InputError("\"" + key + "\" is missing", "Give it a list of strings.");
  }
  std::vector<std::string> texts;
  for (const toml::node& text : *array) texts.push_back(text.value_or(std::string()));
  return texts;
}

void refuse_unknown_keys(const toml::table& table) {
  for (const auto& entry : table) {
    require_choice("key", std::string(entry.first.str()),
                   {"format", "source", "kind", "title", "mistake", "right", "note", "absent",
                    "finding", "near_miss", "launch"});
  }
}

sim::BugForm form_of(const toml::table& table, const fs::path& folder, bool is_usage) {
  if (table.contains("absent")) return sim::BugForm::Absent;
  if (table.contains("launch")) return sim::BugForm::Program;
  if (std::ranges::binary_search(sim::injectable_bugs(), folder.filename().string())) {
    return sim::BugForm::Substitute;
  }
  if (std::ranges::binary_search(sim::analyzer_bugs(), folder.filename().string())) {
    return sim::BugForm::Analyzer;
  }
  if (fs::exists(folder / "fault.patch")) return sim::BugForm::Patch;
  if (is_usage) return sim::BugForm::Scenario;
  throw InputError("nothing repeats this library bug",
                   "Add a substitute with the folder's name, or a fault.patch.");
}

sim::KnownBug read_bug(const toml::table& table, const fs::path& folder) {
  const auto format = table["format"].value_or<std::int64_t>(0);
  io::refuse_newer_format(format, 1, {});
  if (format != 1) throw InputError("unknown format", "Write format = 1.");
  refuse_unknown_keys(table);
  const std::string kind = required_text(table, "kind");
  require_choice("kind", kind, {"library", "usage"});
  sim::KnownBug bug{.id = folder.filename(),
                    .kind = kind == "usage" ? sim::BugKind::Usage : sim::BugKind::Library,
                    .form = form_of(table, folder, kind == "usage")};
  if (bug.form == sim::BugForm::Absent) {
    bug.note = required_text(table, "absent");
  } else {
    bug.note = table["note"].value_or(std::string());
    bug.expected_check = required_text(table, "finding.check");
    std::vector<std::string> checks(sim::kCheckNames.begin(), sim::kCheckNames.end());
    if (bug.form == sim::BugForm::Program) checks = sim::checks::names_of_job_checks();
    require_choice("check", bug.expected_check, checks);
    bug.expected_words = required_texts(table, "finding.words");
  }
  const bool is_program = bug.form == sim::BugForm::Program;
  if (!is_program || table.contains("source")) bug.source = required_text(table, "source");
  bug.title = required_text(table, "title");
  bug.mistake = required_text(table, "mistake");
  bug.right = required_text(table, "right");
  bug.faulty_scenario =
      folder / (bug.form == sim::BugForm::Analyzer ? "analysis.toml" : "scenario.toml");
  if (is_program) {
    bug.faulty_scenario = folder / "program.py";
    bug.launch = {.spawns = table.at_path("launch.spawns").value_or(false),
                  .checks_parity = table.at_path("launch.parity").value_or(false),
                  .prints = required_texts(table, "launch.prints")};
    if (const toml::array* sizes = table.at_path("launch.fails_on").as_array()) {
      for (const toml::node& size : *sizes) bug.launch.fails_on.push_back(size.value_or(0));
    }
  }
  bug.clean_scenario = bug.faulty_scenario;
  if (bug.form == sim::BugForm::Scenario) bug.clean_scenario = folder / "mended.toml";
  if (table.contains("near_miss")) {
    bug.near_miss = {required_text(table, "near_miss.why"), required_texts(table, "near_miss.set")};
  }
  return bug;
}

sim::KnownBug load_bug(const fs::path& folder) {
  const std::string path = folder / "bug.toml";
  try {
    return read_bug(toml::parse_file(path), folder);
  } catch (const toml::parse_error& error) {
    throw InputError(std::string(error.description()), "", {path, error.source().begin.line});
  } catch (const InputError& error) {
    throw InputError(error.cause(), error.remedy(), {path});
  }
}

void run_analysis_trial(const sim::AnalysisScenario& scenario, const std::string& fault,
                        sim::Trial& trial) {
  const sim::AnalysisVerdict verdict =
      sim::judge_analysis(scenario, sim::observe_analysis(scenario, fault));
  trial.ok = verdict.ok();
  trial.findings = verdict.findings;
  trial.compared = verdict.compared;
  trial.implementation = "the analyzer, in the simulator";
}

sim::Trial run_trial(sim::BugForm form, sim::ComputeDevice device, const std::string& path,
                     const std::string& fault, const std::vector<std::string>& overrides = {}) {
  sim::Trial trial{.replay = {"run", path}};
  if (device != sim::ComputeDevice::Cpu) {
    trial.replay.insert(trial.replay.end(), {"--device", sim::name_of_device(device)});
  }
  if (form == sim::BugForm::Analyzer) trial.replay = {"analyze", path, "--verify"};
  for (const std::string& change : overrides)
    trial.replay.insert(trial.replay.end(), {"--set", change});
  if (!fault.empty()) trial.replay.insert(trial.replay.end(), {"--inject", fault});
  try {
    if (form == sim::BugForm::Analyzer) {
      run_analysis_trial(sim::load_analysis_scenario(path, overrides), fault, trial);
      return trial;
    }
    const sim::Scenario scenario = sim::load_scenario(path, overrides);
    const sim::RunResult result = sim::run_scenario(scenario, {.inject = fault, .device = device});
    trial.ok = result.ok;
    trial.findings = result.verdict.findings;
    trial.implementation =
        sim::describe_implementation(sim::run_json({.result = result}, /*lists_tables=*/false));
    for (const sim::CheckResult& check : result.verdict.checks) trial.compared += check.compared;
  } catch (const InputError& error) {
    trial.findings.push_back({std::string(name_of_check(sim::checks::Check::Preflight)),
                              error.cause() + "\n" + error.remedy()});
  }
  return trial;
}

sim::RunReport launch_form(const sim::KnownBug& bug, const std::string& form, Console& console) {
  return launch(
      {.program = {.script = bug.faulty_scenario, .arguments = {form}, .spawns = bug.launch.spawns},
       .world_sizes = bug.launch.spawns ? std::vector{1} : std::vector{1, 2, 3, 4},
       .checks_parity = bug.launch.checks_parity,
       .replayed_flags = std::vector<std::string>(bug.launch.spawns ? 1 : 0, "--spawns")},
      console);
}

sim::Trial trial_of(const sim::RunReport& report) {
  const sim::WorldReport& shown = report.world_to_show();
  sim::Trial trial{.ok = report.judgement() == sim::Judgement::Pass,
                   .findings = shown.result.verdict.findings,
                   .implementation = sim::describe_implementation(sim::run_json(shown, false)),
                   .replay = shown.replay};
  for (const sim::WorldReport& world : report.worlds) {
    for (const sim::CheckResult& check : world.result.verdict.checks)
      trial.compared += check.compared;
  }
  return trial;
}

InputError refusal_to_inject(const sim::KnownBug& bug) {
  const std::string cannot = "bug \"" + bug.id + "\" cannot be injected: ";
  if (bug.form == sim::BugForm::Program) {
    return {cannot + "it is a mistake in a PyTorch script", "Run `shardsim repro " + bug.id + "`."};
  }
  if (bug.form == sim::BugForm::Patch) {
    return {cannot + "its fault is a patch to the library",
            "Run `ci/mutate --patches`, or apply its fault.patch with `git apply` and rebuild."};
  }
  if (bug.form == sim::BugForm::Analyzer) {
    return {cannot + "it is in the data analyzer, which no scenario of embeddings runs",
            "Run `shardsim analyze " + bug.faulty_scenario + " --verify --inject " + bug.id + "`."};
  }
  if (bug.form == sim::BugForm::Scenario) {
    return {cannot + "it is a mistake in a scenario",
            "Run " + bug.faulty_scenario + " without --inject."};
  }
  return {cannot + "nothing goes wrong that way in shardsim",
          "`shardsim repro " + bug.id + "` shows why."};
}

}  // namespace

std::string fixtures_folder(const std::string& name) {
  std::error_code error;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  const fs::path expected = prefix / "share/shardsim/fixtures" / name;
  const fs::path folder = fs::canonical(expected, error);
  if (error) throw EnvironmentError("the bug fixtures are missing from " + expected.string());
  // A short path makes a replay command easier to read.
  const fs::path relative = fs::relative(folder, error);
  return relative.empty() || *relative.begin() == ".." ? folder : relative;
}

std::vector<sim::KnownBug> load_known_bugs(const std::string& folder) {
  std::vector<sim::KnownBug> bugs;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory()) bugs.push_back(load_bug(entry.path()));
  }
  if (bugs.empty()) throw EnvironmentError("there are no bug fixtures in " + folder);
  std::ranges::sort(bugs, {}, &sim::KnownBug::id);
  return bugs;
}

std::vector<sim::KnownBug> all_known_bugs() {
  std::vector<sim::KnownBug> bugs = load_known_bugs(fixtures_folder("bugs"));
  std::ranges::move(load_known_bugs(fixtures_folder("programs")), std::back_inserter(bugs));
  return bugs;
}

void require_injectable(const std::string& id) {
  const std::vector<std::string> injectable = sim::injectable_bugs();
  if (std::ranges::binary_search(injectable, id)) return;
  for (const sim::KnownBug& bug : all_known_bugs()) {
    if (bug.id == id) throw refusal_to_inject(bug);
  }
  require_choice("injectable bug", id, injectable);
}

sim::Reproduction reproduce(const sim::KnownBug& bug, sim::ComputeDevice device) {
  const std::string fault = bug.form == sim::BugForm::Scenario ? "" : bug.id;
  sim::Reproduction reproduction{.bug = bug,
                                 .clean = run_trial(bug.form, device, bug.clean_scenario, "")};
  if (!bug.has_faulty_run()) return reproduction;
  reproduction.faulty = run_trial(bug.form, device, bug.faulty_scenario, fault);
  if (bug.near_miss) {
    reproduction.near_miss =
        run_trial(bug.form, device, bug.faulty_scenario, fault, bug.near_miss->overrides);
  }
  return reproduction;
}

sim::Reproduction reproduce_program(const sim::KnownBug& bug, Console& console) {
  sim::RunReport fixed;
  try {
    fixed = launch_form(bug, "fixed", console);
  } catch (const EnvironmentError& error) {
    refuse_if_interrupted();
    return {.bug = bug, .skipped = error.what()};
  }
  sim::Reproduction reproduction{.bug = bug, .clean = trial_of(fixed)};
  for (const sim::Finding& finding : reproduction.clean.findings) {
    if (finding.message.find("No module named") == std::string::npos) continue;
    return {.bug = bug, .skipped = finding.message.substr(0, finding.message.find('\n'))};
  }
  const std::vector<std::string>& prints = bug.launch.prints;
  for (std::size_t i = 0; i < fixed.worlds.size() && reproduction.clean.ok; ++i) {
    const std::string& line = prints[std::min(i, prints.size() - 1)];
    const std::string& output = fixed.worlds[i].result.outputs.at(0).out;
    reproduction.clean.ok = output.ends_with(line + "\n");
    if (reproduction.clean.ok) continue;
    reproduction.clean.findings.push_back(
        {"output", "it prints " + excerpt(output) + ", and not " + excerpt(line)});
  }
  const sim::RunReport faulty = launch_form(bug, "faulty", console);
  reproduction.faulty = trial_of(faulty);
  std::vector<std::int32_t> failed;
  for (const sim::WorldReport& world : faulty.worlds) {
    if (world.judgement() != sim::Judgement::Pass) failed.push_back(world.result.world_size);
  }
  if (failed != bug.launch.fails_on) {
    reproduction.faulty.findings = {{"worlds", "it fails on the world sizes [" + as_ranges(failed) +
                                                   "], and not " + as_ranges(bug.launch.fails_on)}};
  }
  return reproduction;
}

}  // namespace shardsim::cli
