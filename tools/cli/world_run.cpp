#include "tools/cli/world_run.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <set>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"

namespace shardsim::cli {
namespace {

// A result that depends on the schedule has an unordered access behind it, whether or not the
// vector clocks saw one.
void fail_for_difference(sim::RunResult& result, const std::string& difference) {
  result.ok = false;
  result.captured.remark = "No single timeline shows that two schedules disagree.";
  result.verdict.fail({std::string(name_of_check(sim::checks::Check::HappensBefore)),
                       "the result depends on the schedule: " + difference});
}

std::vector<std::string> unmet_demands(const sim::RunResult& result, const Demands& demands) {
  const sim::Verdict& verdict = result.verdict;
  // A finding stops a run early, which is reason enough for whatever it then skipped.
  if (!verdict.findings.empty() || !verdict.unsupported.empty()) return {};
  std::vector<std::string> unmet;
  for (const sim::CheckResult& check : verdict.checks) {
    const bool is_required = std::ranges::count(demands.required_checks, check.name) > 0;
    if (is_required && check.status == sim::CheckStatus::Skipped) {
      unmet.push_back(fmt::format(
          "{} is required, but {}: {}", check.name,
          check.compared == 0 ? "compared nothing" : "could not have failed", check.reason));
    }
  }
  for (const std::string& name : demands.required_checks) {
    if (std::ranges::count(verdict.checks, name, &sim::CheckResult::name) > 0) continue;
    unmet.push_back(name + " is required, but is not among this run's checks");
  }
  if (demands.warnings_as_errors && !verdict.warnings.empty()) {
    unmet.push_back("--warnings-as-errors, and the run has " +
                    shardsim::counted(count_of(verdict.warnings), "warning"));
  }
  return unmet;
}

}  // namespace

Demands demands_from(const Arguments& arguments, const std::vector<std::string>& checks) {
  constexpr std::uint64_t kMostSchedules = 1'000'000'000;
  const auto seed = arguments.number("--schedule-seed", 0, std::numeric_limits<uint64_t>::max());
  const auto count = arguments.number("--schedules", 1, kMostSchedules);
  Demands demands{.first_schedule_seed = seed.value_or(0),
                  .schedule_count = static_cast<std::int64_t>(count.value_or(1)),
                  .warnings_as_errors = arguments.has("--warnings-as-errors")};
  for (const std::string& list : arguments.all("--require")) {
    for (std::string& name : comma_separated(list)) {
      require_choice("check", name, checks);
      demands.required_checks.push_back(std::move(name));
    }
  }
  return demands;
}

void require_one_world(const Arguments& arguments, const std::string& flag,
                       std::size_t world_count) {
  if (!arguments.has(flag) || world_count == 1) return;
  throw InputError(flag + " takes a single world size", "Choose one, as in --world 4.");
}

std::vector<std::string> repeated_flags(const Arguments& arguments,
                                        const std::vector<std::string>& with_values,
                                        const std::vector<std::string>& switches) {
  std::vector<std::string> words;
  for (const std::string& flag : with_values) {
    for (const std::string& value : arguments.all(flag)) words.insert(words.end(), {flag, value});
  }
  std::ranges::copy_if(switches, std::back_inserter(words),
                       [&](const std::string& flag) { return arguments.has(flag); });
  return words;
}

std::string digest_difference(const sim::RunResult& first, const sim::RunResult& next) {
  if (first.verdict.digest == next.verdict.digest) return {};
  return fmt::format("schedule seed {} gives digest {}, schedule seed {} gives {}",
                     first.schedule_seed, shardsim::as_digest(first.verdict.digest),
                     next.schedule_seed, shardsim::as_digest(next.verdict.digest));
}

sim::WorldReport run_world(const ScheduleRunner& run, const Demands& demands,
                           std::vector<std::string> replay, const Difference& difference) {
  sim::WorldReport report{.result = run(demands.first_schedule_seed), .replay = std::move(replay)};
  std::set<std::uint64_t> interleavings = {report.result.schedule_fingerprint};
  bool results_differ = false;
  for (; report.result.ok && report.schedule_count < demands.schedule_count;
       ++report.schedule_count) {
    sim::RunResult next = run(demands.first_schedule_seed + report.schedule_count);
    interleavings.insert(next.schedule_fingerprint);
    const std::string how = next.ok ? difference(report.result, next) : "";
    results_differ = !how.empty();
    if (results_differ) fail_for_difference(next, how);
    if (!next.ok) report.result = std::move(next);
  }
  report.interleaving_count = count_of(interleavings);
  report.unmet = unmet_demands(report.result, demands);

  if (!report.result.verdict.target.empty()) return report;
  // One schedule alone cannot show that two disagree.
  report.replay.emplace_back(results_differ ? "--schedules" : "--schedule-seed");
  report.replay.push_back(results_differ ? std::to_string(report.schedule_count)
                                         : std::to_string(report.result.schedule_seed));
  return report;
}

std::vector<const sim::WorldReport*> worlds_with_captures(const sim::RunReport& report) {
  constexpr std::size_t kMostWorlds = 4;
  std::vector<const sim::WorldReport*> worlds;
  std::set<std::string_view> checks;
  for (const sim::WorldReport& world : report.worlds) {
    const std::size_t known_count = checks.size();
    for (const sim::Finding& finding : world.result.verdict.findings) checks.insert(finding.check);
    if (checks.size() > known_count && worlds.size() < kMostWorlds) worlds.push_back(&world);
  }
  if (worlds.empty()) worlds.push_back(&report.world_to_show());
  return worlds;
}

void drop_unshown_captures(sim::RunReport& report) {
  const std::vector<const sim::WorldReport*> shown = worlds_with_captures(report);
  for (sim::WorldReport& world : report.worlds) {
    if (std::ranges::count(shown, &world) == 0) world.result.captured = sim::RunCapture();
  }
}

}  // namespace shardsim::cli
