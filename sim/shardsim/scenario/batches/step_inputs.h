#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/observer.h"

// A step's inputs, which is all that the oracle may know of where they come from.
namespace shardsim::sim {

struct RankInputs {
  std::int64_t first_sample = 0;  ///< Global number.
  JaggedBatch features;           ///< Every feature that a table reads, once.
  /// The gradient of each lookup's output, from the seed; none in an evaluation step. It is the
  /// world size (and, for a mean, the number of ids pooled) times a value that depends on the
  /// global sample alone, so the mean over ranks is exact and the same on every world.
  std::vector<Vectors> gradients;
};

struct StepInputs {
  StepInfo info;                  ///< The clock is the step.
  std::vector<RankInputs> ranks;  ///< One per rank.
};

}  // namespace shardsim::sim
