#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/lookup_kernel.h"

// What the host can check of a launch on any device. Each function throws ShapeError.
namespace shardsim {

/// Every run lies within the batch's tensors, and its vectors lie apart within `vectors`.
void require_runs_fit(const LookupBatch& batch, const Tensor<float>& vectors);

/// There is a step for each store, and the store has the state that the step's optimizer needs.
void require_steps_fit(const LookupBatch& batch, const std::vector<UpdateStep>& steps);

/// There is a result for each store, with room for all its rows. Call `require_runs_fit` first.
void require_results_fit(const LookupBatch& batch, const std::vector<RowGradients>& results);

/// A pooled run's bags tile its ids. `offsets` are the batch's, where the host can read them.
void require_bags_tile_ids(const BagRun& run, const RowStore& store, const std::int64_t* offsets);

}  // namespace shardsim
