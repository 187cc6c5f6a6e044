#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/cpu/lookup_launch.h"
#include "shardsim/kernels/cpu/occurrences.h"

// How a launch is cut up for threads. A sum is never cut: an output vector has one task, and so has
// a row with all its gradients. Results are therefore the same on any number of threads.
namespace shardsim::cpu {

struct UpdateTask {
  std::int64_t store = 0;
  RowShare share;
  std::int64_t cost = 0;
};

/// How many threads the batch is worth.
[[nodiscard]] std::int32_t threads_for(const LaunchedBatch& batch);

/// Replaces `tasks` with parts of the batch's runs that between them have every vector.
void plan_forward(const LaunchedBatch& batch, std::int32_t thread_count,
                  std::vector<BagRun>& tasks);

/// Replaces `tasks` with shares of the stores that have ids, the longest first.
void plan_update(const LaunchedBatch& batch, std::int32_t thread_count,
                 std::vector<UpdateTask>& tasks);

}  // namespace shardsim::cpu
