#pragma once

#include "shardsim/checks/judge.h"
#include "shardsim/runner/run.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/dealer.h"

namespace shardsim::sim {

/// Runs the library on the scenario's ranks, as fibers, and hands all that they observe to `sink`.
[[nodiscard]] RuntimeReport simulate_ranks(const Scenario& scenario, const RunOptions& options,
                                           Dealer& dealer, ObservationSink& sink);

}  // namespace shardsim::sim
