#pragma once

#include "shardsim/checks/judge/judge.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// Runs the library on the scenario's ranks, as fibers, and hands all that they observe to `sink`.
[[nodiscard]] RuntimeReport simulate_ranks(const Scenario& scenario, const RunOptions& options,
                                           BatchLoader& loader, ObservationSink& sink);

}  // namespace shardsim::sim
