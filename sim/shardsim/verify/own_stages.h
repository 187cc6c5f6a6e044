#pragma once

#include <span>
#include <vector>

#include "shardsim/core/random.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/train/staged_pipeline.h"

namespace shardsim::sim {

/// A rank with nothing to look up need not name the features, like one whose data has run out.
[[nodiscard]] JaggedBatch without_needless_keys(const JaggedBatch& batch);

/// Broadcasts and sums tensors of every element type, as a user does with dense layers. Throws
/// InvariantError if a result is wrong.
void check_own_collectives(Stream& stream, Communicator& world, Random random);

/// A test gives a faulty one in place of the pipeline's own.
using ProgressFunction =
    std::function<std::optional<InFlightBatch>(StagedPipeline&, BatchIterator&)>;

/// Takes one rank's steps through a StagedPipeline as a user would write it, changing stream
/// wherever that is allowed, and flushing once. Returns each step's outputs. Throws InvariantError
/// if the pipeline loses anything, or loads its batches at the wrong time.
[[nodiscard]] std::vector<std::vector<Vectors>> run_own_stages(
    RankContext& rank, const Scenario& scenario, std::span<const StepInputs> steps,
    const ProgressFunction& progress = &StagedPipeline::progress);

}  // namespace shardsim::sim
