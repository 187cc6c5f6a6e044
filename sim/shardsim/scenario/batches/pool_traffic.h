#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// What one rank asks of one pool in one step: an update, then a lookup, each with an id per
/// sample.
struct PoolTraffic {
  std::vector<std::int64_t> updated_ids;
  std::vector<float> values;  ///< For a tensor pool.
  JaggedBatch bags;           ///< For a KJT pool.
  std::vector<std::int64_t> looked_up_ids;
};

/// Ids come from few enough that ranks overwrite, and read, each other's entries in a pool of any
/// size.
[[nodiscard]] PoolTraffic draw_pool_traffic(const Scenario& scenario, std::size_t pool,
                                            std::int64_t step, Rank rank);

}  // namespace shardsim::sim
