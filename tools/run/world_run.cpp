#include "tools/run/world_run.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "shardsim/core/text.h"

namespace shardsim::cli {
namespace {

// A result that depends on the schedule has an unordered access behind it, whether or not the
// vector clocks saw one.
void fail_for_digest(sim::RunResult& result, const sim::RunResult& first) {
  result.ok = false;
  result.captured.remark = "No single timeline shows that two schedules disagree.";
  result.verdict.fail(sim::checks::Check::HappensBefore,
                      {.message = fmt::format(
                           "the result depends on the schedule: schedule seed {} gives digest {}, "
                           "schedule seed {} gives {}",
                           first.schedule_seed, shardsim::as_digest(first.verdict.digest),
                           result.schedule_seed, shardsim::as_digest(result.verdict.digest))});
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
  if (demands.warnings_as_errors && !verdict.warnings.empty()) {
    unmet.push_back("--warnings-as-errors, and the run has " +
                    shardsim::counted(count_of(verdict.warnings), "warning"));
  }
  return unmet;
}

}  // namespace

sim::WorldReport run_world(const ScheduleRunner& run, const Demands& demands,
                           std::vector<std::string> replay) {
  sim::WorldReport report{.result = run(demands.first_schedule_seed), .replay = std::move(replay)};
  std::set<std::uint64_t> interleavings = {report.result.schedule_fingerprint};
  bool digests_differ = false;
  for (; report.result.ok && report.schedule_count < demands.schedule_count;
       ++report.schedule_count) {
    sim::RunResult next = run(demands.first_schedule_seed + report.schedule_count);
    interleavings.insert(next.schedule_fingerprint);
    digests_differ = next.ok && next.verdict.digest != report.result.verdict.digest;
    if (digests_differ) fail_for_digest(next, report.result);
    if (!next.ok) report.result = std::move(next);
  }
  report.interleaving_count = count_of(interleavings);
  report.unmet = unmet_demands(report.result, demands);

  if (!report.result.verdict.target.empty()) return report;
  // One schedule alone cannot show that two disagree.
  report.replay.emplace_back(digests_differ ? "--schedules" : "--schedule-seed");
  report.replay.push_back(digests_differ ? std::to_string(report.schedule_count)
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
