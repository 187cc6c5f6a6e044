#include "shardsim/verify/run.h"

#include <algorithm>
#include <atomic>

#include "shardsim/bugs/substitutes.h"
#include "shardsim/checks/judge/judge.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/verify/checkpoint_run.h"
#include "shardsim/verify/closing.h"
#include "shardsim/verify/mpi_ranks.h"
#include "shardsim/verify/simulated_ranks.h"
#include "shardsim/verify/unchecked.h"

namespace shardsim::sim {
namespace {

// A rank that meets bad input has found a mistake of the user's, not of the library's.
void rethrow_if_not_a_finding(const RuntimeReport& report) {
  if (!report.failure || !report.failure->error) return;
  try {
    std::rethrow_exception(report.failure->error);
  } catch (const InputError&) {
    throw;
  } catch (const EnvironmentError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (...) {
    return;
  }
}

// Every process goes on to the same next run only if all know how this one ended.
void finish_on_processes(MpiJob& job, RunResult& result) {
  for (CheckResult& check : result.verdict.checks) {
    const bool needs_simulator = check.name == "happens-before" || check.name == "device-placement";
    if (needs_simulator && check.status == CheckStatus::Skipped) {
      check.reason = "only the simulator tracks buffers";
    }
  }
  if (job.has_failed()) return;
  const std::vector<std::int64_t> shared =
      job.share({result.ok ? 1 : 0, static_cast<std::int64_t>(result.verdict.digest)});
  result.ok = shared[0] == 1;
  result.verdict.digest = static_cast<std::uint64_t>(shared[1]);
}

RunResult run_launch(const Scenario& scenario, const RunOptions& options, BatchLoader& loader,
                     checks::CheckpointLink* link) {
  Judge judge(scenario, {.metadata_only = options.metadata_only,
                         .has_unfused = options.runs_unfused && !options.metadata_only,
                         .record = options.record,
                         .link = link,
                         .has_own_split_rule = options.has_own_split_rule,
                         .own_formula = options.own_formula});
  RuntimeReport runtime = options.job != nullptr
                              ? run_mpi_ranks(*options.job, scenario, options, loader, judge)
                              : simulate_ranks(scenario, options, loader, judge);
  if (runtime.dropped_a_wait) options.note_fault_run();
  if (options.timeline != nullptr) *options.timeline = std::move(runtime.timeline);
  rethrow_if_not_a_finding(runtime);

  RunResult result{.world_size = scenario.world_size,
                   .seed = scenario.seed,
                   .schedule_seed = options.schedule_seed,
                   .schedule_fingerprint = runtime.schedule_fingerprint,
                   .moved_bytes = runtime.moved_bytes,
                   .backend = options.job != nullptr ? options.job->backend() : "sim",
                   .device = name_of_device(options.device),
                   .simd = cpu_simd_target(),
                   .injected = options.inject,
                   .verdict = judge.finish(runtime)};
  close_result(loader, options.metadata_only, result);
  if (options.job != nullptr) finish_on_processes(*options.job, result);
  return result;
}

RunResult run_launches(const Scenario& scenario, const RunOptions& options) {
  if (!options.metadata_only &&
      (scenario.checkpoint || options.checkpoint.load || options.checkpoint.save)) {
    return run_with_checkpoints(scenario, options, run_launch);
  }
  if (!options.metadata_only)
    return run_launch(scenario, options, *make_batch_loader(scenario), nullptr);
  // The layout can be checked even where a step would be too large to deal.
  Scenario without_steps = scenario;
  without_steps.steps = 0;
  return run_launch(scenario, options, *make_batch_loader(without_steps), nullptr);
}

}  // namespace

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
  result.has_run_fault = has_run_fault;
  if (!options.inject.empty() && options.job != nullptr && !options.job->has_failed()) {
    result.has_run_fault = options.job->sum_over_job({result.has_run_fault ? 1 : 0}).front() > 0;
  }
  note_what_never_happened(scenario, options, result);
  return result;
}

}  // namespace shardsim::sim
