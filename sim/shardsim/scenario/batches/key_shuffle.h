#pragma once

#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/random.h"

namespace shardsim::sim {

/// The same features in an order drawn from `random`, and among them a copy of the first under a
/// name that no other has.
[[nodiscard]] JaggedBatch with_shuffled_keys(const JaggedBatch& batch, Random random);

}  // namespace shardsim::sim
