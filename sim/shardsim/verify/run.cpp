#include "shardsim/verify/run.h"

#include <algorithm>
#include <atomic>

#include "shardsim/backend/backend.h"
#include "shardsim/bugs/substitutes.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/verify/launches.h"
#include "shardsim/verify/ranks.h"
#include "shardsim/verify/unchecked.h"

// The unfused reference's work would hide how the model's overlaps, and a timeline grows with the
// steps. So the judged run records none, and the steps to be shown are simulated again.
namespace shardsim::sim {
namespace {

/// Enough for every pipeline to fill.
constexpr std::int64_t kStepsInExcerpt = 4;
/// A rank's step takes some kilobytes of timeline, and all steps up to a finding are recorded.
constexpr std::int64_t kMostRankStepsRecorded = 20'000;

class DiscardingSink final : public ObservationSink {
 public:
  void expect(std::shared_ptr<const StepInputs> /*step*/) override {}
  void observe(Rank /*rank*/, Observation /*observation*/) override {}
  void observe_unfused(Rank /*rank*/, Observation /*observation*/) override {}
  [[nodiscard]] bool has_findings() const override { return false; }
};

Scenario with_at_most(std::int64_t steps, Scenario scenario) {
  scenario.steps = std::min(scenario.steps, steps);
  if (scenario.batches.empty()) {
    std::erase_if(scenario.eval_steps, [&](std::int64_t step) { return step >= scenario.steps; });
  }
  return scenario;
}

void capture_up_to_finding(const Scenario& whole, RunOptions options, RunResult& result) {
  const Verdict& verdict = result.verdict;
  RunCapture& captured = result.captured;
  if (verdict.verified_steps > kMostRankStepsRecorded / whole.world_size) {
    captured.remark = "The finding comes too late for a timeline on this page; --trace writes one.";
    return;
  }
  const Scenario scenario =
      whole.checkpoint ? whole : with_at_most(verdict.verified_steps + kStepsInExcerpt, whole);
  for (const bool runs_unfused : {false, true}) {
    options.runs_unfused = runs_unfused;
    RunResult again = run_launches(scenario, options, true);
    const std::vector<Finding>& findings = again.verdict.findings;
    if (findings.empty() || findings.front().message != verdict.findings.front().message) continue;
    captured.timeline = std::move(again.captured.timeline);
    return;
  }
  captured.remark =
      "The run was repeated for its timeline, saving nothing, and did not fail alike.";
}

void capture_excerpt(const Scenario& whole, RunOptions options, RunResult& result) {
  if (reads_file(whole)) require_rereadable_data(whole, "a page with a timeline");
  if (std::ranges::any_of(result.verdict.findings, is_about_layouts)) {
    result.captured.remark = "The layouts are wrong, so no step counts.";
  } else if (options.metadata_only) {
    result.captured.remark = "A run of metadata only takes no step.";
  } else if (!result.verdict.findings.empty()) {
    capture_up_to_finding(whole, std::move(options), result);
  } else {
    const Scenario scenario = with_at_most(kStepsInExcerpt, whole);
    options.checkpoint = {};
    DiscardingSink sink;
    result.captured.timeline =
        run_ranks(scenario, options, *make_batch_loader(scenario), sink, true).timeline;
  }
}

void capture_timeline(const Scenario& scenario, RunOptions options, RunResult& result) {
  options.runs_unfused = false;
  options.record = nullptr;
  options.on_step = {};
  options.checkpoint.save = {};
  if (options.job != nullptr) {
    result.captured.remark = kOnlySimulatorHasTimeline;
  } else if (options.capture == Capture::Whole) {
    result.captured.timeline = run_launches(scenario, options, true).captured.timeline;
  } else {
    // The verdict matters more than its picture.
    try {
      capture_excerpt(scenario, std::move(options), result);
    } catch (const std::exception& error) {
      result.captured.remark = std::string("The run could not be repeated: ") + error.what();
    }
  }
}

}  // namespace

bool is_about_layouts(const Finding& finding) {
  return std::ranges::any_of(checks::kChecks, [&](const checks::CheckInfo& check) {
    return check.name == finding.check && check.on_layouts != nullptr;
  });
}

RunResult run_scenario(const Scenario& scenario, const RunOptions& options) {
  preflight(scenario);
  if (options.job == nullptr) require_device(options.device);
  if (options.job != nullptr && !waits_dropped_by(options.inject).empty()) {
    throw InputError("only the simulated device can drop the wait of " + options.inject,
                     "Inject this bug with --backend sim.");
  }
  std::atomic<bool> has_run_fault = false;
  RunOptions watched = options;
  watched.note_fault_run = [&] { has_run_fault = true; };
  RunResult result = run_launches(scenario, watched);
  Backend& backend = backend_of(options.job);
  result.has_run_fault = has_run_fault;
  if (!options.inject.empty() && !backend.has_failed()) {
    result.has_run_fault = backend.sum_over_job({result.has_run_fault ? 1 : 0}).front() > 0;
  }
  close_result(scenario, options, result);
  // Every process goes on to the same next run only if all know how this one ended.
  if (!backend.has_failed()) {
    const std::vector<std::int64_t> shared =
        backend.share({result.ok ? 1 : 0, static_cast<std::int64_t>(result.verdict.digest)});
    result.ok = shared[0] == 1;
    result.verdict.digest = static_cast<std::uint64_t>(shared[1]);
  }
  const bool passes = result.ok && result.verdict.unchecked.empty();
  if (options.capture != Capture::Nothing && (options.captures_a_pass || !passes)) {
    capture_timeline(scenario, options, result);
  }
  return result;
}

}  // namespace shardsim::sim
