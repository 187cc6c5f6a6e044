#include "shardsim/cli/known_bugs.h"

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/bugs/substitutes.h"
#include "shardsim/cli/command.h"
#include "shardsim/report/run_report.h"
#include "shardsim/runner/run.h"
#include "shardsim/scenario/format.h"

namespace shardsim::cli {
namespace {

namespace fs = std::filesystem;

std::string required_text(const toml::table& table, const std::string& key) {
  std::string text = table.at_path(key).value_or(std::string());
  if (text.empty()) throw InputError("\"" + key + "\" is missing", "Give it a string.");
  return text;
}

std::vector<std::string> expected_words(const toml::table& table) {
  const toml::array* array = table.at_path("finding.words").as_array();
  if (array == nullptr || !array->is_homogeneous(toml::node_type::string)) {
    throw InputError("\"finding.words\" is missing", "List strings that the finding must contain.");
  }
  std::vector<std::string> words;
  for (const toml::node& word : *array) words.push_back(word.value_or(std::string()));
  return words;
}

sim::KnownBug read_bug(const toml::table& table, const fs::path& folder) {
  if (table["format"].value_or(0) != 1) throw InputError("unknown format", "Write format = 1.");
  const std::string kind = required_text(table, "kind");
  require_choice("kind", kind, {"library", "usage"});
  const std::string check = required_text(table, "finding.check");
  require_choice("check", check, {sim::kCheckNames.begin(), sim::kCheckNames.end()});
  const bool is_usage = kind == "usage";
  const std::string id = folder.filename();
  return {.id = id,
          .source = required_text(table, "source"),
          .kind = is_usage ? sim::BugKind::Usage : sim::BugKind::Library,
          .injectable = std::ranges::binary_search(sim::injectable_bugs(), id),
          .title = required_text(table, "title"),
          .mistake = required_text(table, "mistake"),
          .right = required_text(table, "right"),
          .expected_check = check,
          .expected_words = expected_words(table),
          .faulty_scenario = folder / "scenario.toml",
          .clean_scenario = folder / (is_usage ? "mended.toml" : "scenario.toml")};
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

sim::Trial run_trial(const std::string& path, const std::string& fault) {
  sim::Trial trial{.replay = {"run", path}};
  if (!fault.empty()) trial.replay.insert(trial.replay.end(), {"--inject", fault});
  try {
    const sim::Scenario scenario = sim::load_scenario(path);
    sim::preflight(scenario);
    const sim::RunResult result = sim::run_scenario(scenario, {.inject = fault});
    trial.ok = result.ok;
    trial.findings = result.verdict.findings;
    trial.implementation = sim::describe_implementation(result);
    for (const sim::CheckResult& check : result.verdict.checks) trial.compared += check.compared;
  } catch (const InputError& error) {
    trial.findings.push_back({"preflight", error.cause() + "\n" + error.remedy()});
  }
  return trial;
}

}  // namespace

std::string bug_fixtures_folder() {
  std::error_code error;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  const fs::path expected = prefix / "share/shardsim/fixtures/bugs";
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

sim::Reproduction reproduce(const sim::KnownBug& bug) {
  return {bug, run_trial(bug.faulty_scenario, bug.kind == sim::BugKind::Library ? bug.id : ""),
          run_trial(bug.clean_scenario, "")};
}

}  // namespace shardsim::cli
