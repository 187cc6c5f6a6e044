#pragma once

#include <span>
#include <vector>

#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"

namespace shardsim::sim {

/// A rank with nothing to look up need not name the features, like one whose data has run out.
[[nodiscard]] JaggedBatch without_needless_keys(const JaggedBatch& batch);

/// Takes one rank's steps through a StagedPipeline as a user would write it, changing stream
/// wherever that is allowed, and flushing once. Returns each step's outputs. Throws InvariantError
/// if the pipeline loses anything, or loads its batches at the wrong time.
[[nodiscard]] std::vector<std::vector<Vectors>> run_own_stages(RankContext& rank,
                                                               const Scenario& scenario,
                                                               std::span<const StepInputs> steps);

}  // namespace shardsim::sim
