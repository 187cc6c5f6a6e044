#pragma once

#include <exception>

#include "shardsim/runtime/scheduler.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim::sim::runtime {

/// What all parts of one simulation share.
struct RunState {
  explicit RunState(const SimulationOptions& run_options);

  [[nodiscard]] bool is_ending() const { return report.failure || report.stopped; }
  /// Ends the run, unless it is ending already.
  void fail(RuntimeFailure failure);

  const SimulationOptions& options;
  Scheduler scheduler;
  RuntimeReport report;
  const Actor* moving = nullptr;
  std::int64_t collective_count = 0;
};

/// The failure for an exception. `source` says who threw, such as "rank 3".
[[nodiscard]] RuntimeFailure failure_of(const std::exception_ptr& error, const std::string& source,
                                        Rank rank, std::int64_t step);

}  // namespace shardsim::sim::runtime
