#include "shardsim/runtime/run_state.h"

#include <utility>

namespace shardsim::sim::runtime {

RunState::RunState(const SimulationOptions& run_options)
    : options(run_options),
      scheduler(options.schedule_seed, options.world.size,
                options.slow_rank ? options.slow_rank->rank : -1) {
  report.operation_counts.resize(options.world.size);
}

void RunState::fail(RuntimeFailure failure) {
  if (!is_ending()) report.failure = std::move(failure);
}

RuntimeFailure failure_of(const std::exception_ptr& error, const std::string& source, Rank rank,
                          std::int64_t step) {
  RuntimeFailure failure{.ranks = {rank}, .step = step, .error = error};
  try {
    std::rethrow_exception(error);
  } catch (const CollectiveMismatchError& mismatch) {
    return {.kind = FailureKind::CollectiveMismatch,
            .message = mismatch.what(),
            .ranks = mismatch.ranks(),
            .step = mismatch.step(),
            .table = mismatch.table()};
  } catch (const std::exception& known) {
    failure.message = source + ": " + known.what();
  } catch (...) {
    failure.message = source + ": an exception that is not a std::exception";
  }
  return failure;
}

}  // namespace shardsim::sim::runtime
