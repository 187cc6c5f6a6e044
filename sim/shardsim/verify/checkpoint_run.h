#pragma once

#include <functional>

#include "shardsim/checks/checkpoint_roundtrip.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// One launch of the ranks, under one plan. `options.checkpoint` says what they load and save.
using LaunchRunner = std::function<RunResult(const Scenario&, const RunOptions&, BatchLoader&,
                                             checks::CheckpointLink*)>;

/// A run with a checkpoint to load, to save, or in its middle, as the legs between them. What was
/// saved is also loaded into a fresh model, which must then have the verified last state. A
/// record is of the first leg.
[[nodiscard]] RunResult run_with_checkpoints(const Scenario& scenario, const RunOptions& options,
                                             const LaunchRunner& run_launch);

}  // namespace shardsim::sim
