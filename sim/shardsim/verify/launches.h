#pragma once

#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// Starts the scenario's ranks and judges them: once, or for a run with checkpoints once between
/// each two of them. What was saved is also loaded into a fresh model, which must then have the
/// verified final state. The record is of the first launch, and the timeline of the last. The
/// result has yet to go through `close_result`.
[[nodiscard]] RunResult run_launches(const Scenario& scenario, const RunOptions& options,
                                     bool records_timeline = false);

}  // namespace shardsim::sim
