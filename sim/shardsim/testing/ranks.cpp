#include <numeric>

#include "shardsim/backend/backend.h"
#include "shardsim/checks/runtime_checks.h"
#include "shardsim/testing.h"
#include "shardsim/testing/sweep.h"

namespace shardsim::sim {
namespace {

Outcome checked_run(const RankProgram& program, const TestRun& run,
                    const std::function<void(Outcome&)>& after_run) {
  const World world{run.world_size, std::gcd(run.local_world_size, run.world_size)};
  const RuntimeReport report =
      simulator().run({{.world = world, .schedule_seed = run.schedule_seed}}, program);
  Outcome outcome{.run = run, .run_count = 1};
  if (const auto& failure = report.failure) {
    outcome.check = checks::finding_of(*failure, checks::RankCode::User).check;
    outcome.message = failure->message;
    outcome.error = failure->error;
  }
  if (after_run) after_run(outcome);
  outcome.message = outcome.ok() ? "all checks held in 1 run"
                                 : describe_failed_run(outcome.check, run, outcome.message);
  return outcome;
}

}  // namespace

Outcome check_ranks_once(const RankProgram& program, const TestRun& run) {
  return checked_run(program, run, {});
}

Outcome check_ranks(const RankProgram& program, const Sweep& sweep,
                    const std::function<void(Outcome&)>& after_run) {
  return run_sweep(sweep, {1, 2, 3, 4, 5, 8},
                   [&](const TestRun& run) { return checked_run(program, run, after_run); });
}

}  // namespace shardsim::sim
