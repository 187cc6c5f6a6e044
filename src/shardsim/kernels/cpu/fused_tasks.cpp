#include "shardsim/kernels/cpu/fused_tasks.h"

#include <algorithm>
#include <functional>

#include "shardsim/device/thread_pool.h"

namespace shardsim::cpu {
namespace {

/// In cache lines read and written, which take a nanosecond each at the least.
constexpr std::int64_t kLeastCostPerThread = 8192;
/// More tasks than threads let one that starts late, or draws long bags, be made up for.
constexpr std::int64_t kForwardTasksPerThread = 4;

std::int64_t cost_of(const BagRun& run, const RowAccessor& store) {
  return (run.ids.size() + run.vector_count()) * (store.width / 16 + 1);
}

std::int64_t cost_of(const LaunchedBatch& batch, std::span<const BagRun> runs) {
  std::int64_t cost = 0;
  for (const BagRun& run : runs) cost += cost_of(run, batch.accessor(run.store));
  return cost;
}

/// Into how many parts to cut `cost`, if `total` is to make `total_parts`.
std::int64_t parts_for(std::int64_t cost, std::int64_t total, std::int64_t total_parts) {
  const std::int64_t part_cost = total / total_parts + 1;
  return (cost + part_cost - 1) / part_cost;
}

BagRun vectors_of(const BagRun& run, const IdArrays& ids, Range vectors) {
  BagRun part = run;
  part.bags = {run.bags.begin + vectors.begin, run.bags.begin + vectors.end};
  part.ids = {ids.ids_of(run, vectors.begin).begin, ids.ids_of(run, vectors.end - 1).end};
  part.vector_offset += vectors.begin * run.vector_stride;
  return part;
}

}  // namespace

std::int32_t threads_for(const LaunchedBatch& batch) {
  const std::int64_t worth = cost_of(batch, batch.runs()) / kLeastCostPerThread;
  if (worth < 2) return 1;
  return static_cast<std::int32_t>(std::min<std::int64_t>(worth, cpu_thread_count()));
}

void plan_forward(const LaunchedBatch& batch, std::int32_t thread_count,
                  std::vector<BagRun>& tasks) {
  tasks.clear();
  const std::int64_t total = cost_of(batch, batch.runs());
  const std::int64_t total_parts = thread_count == 1 ? 1 : thread_count * kForwardTasksPerThread;
  for (const BagRun& run : batch.runs()) {
    const std::int64_t count = run.vector_count();
    const std::int64_t parts =
        std::min(count, parts_for(cost_of(run, batch.accessor(run.store)), total, total_parts));
    for (std::int64_t part = 0; part < parts; ++part) {
      tasks.push_back(
          vectors_of(run, batch.ids(), {count * part / parts, count * (part + 1) / parts}));
    }
  }
}

void plan_update(const LaunchedBatch& batch, std::int32_t thread_count,
                 std::vector<UpdateTask>& tasks) {
  tasks.clear();
  const std::int64_t total = cost_of(batch, batch.runs());
  for (std::int64_t store = 0; store < batch.store_count(); ++store) {
    // Each share reads all the store's ids, so there are no more than there are threads.
    const std::int64_t cost = cost_of(batch, batch.gradients_of(store, nullptr).runs);
    const auto count = static_cast<std::int32_t>(parts_for(cost, total, thread_count));
    for (std::int32_t index = 0; index < count; ++index) {
      tasks.push_back({store, {index, count}, cost / count});
    }
  }
  if (thread_count > 1) std::ranges::sort(tasks, std::greater{}, &UpdateTask::cost);
}

}  // namespace shardsim::cpu
