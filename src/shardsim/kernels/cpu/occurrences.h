#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/kernels/cpu/fused_simd.h"
#include "shardsim/kernels/cpu/lookup_launch.h"

namespace shardsim::cpu {

/// The data of `scratch`, grown to at least `size` elements.
template <typename T>
[[nodiscard]] T* scratch_of(std::vector<T>& scratch, std::int64_t size) {
  if (count_of(scratch) < size) scratch.resize(size);
  return scratch.data();
}

/// One of `count` sets of rows, of about equal size, into which a store is split among threads.
struct RowShare {
  std::int32_t index = 0;
  std::int32_t count = 1;

  /// Sixteen neighbours stay together, since their per-row state shares a cache line.
  [[nodiscard]] bool has(std::int64_t row) const {
    const std::uint64_t hash = static_cast<std::uint64_t>(row >> 4) * 0x9e3779b97f4a7c15 >> 32U;
    return hash * static_cast<std::uint64_t>(count) >> 32U == static_cast<std::uint64_t>(index);
  }
};

/// Groups a store's ids by row, keeping their order within a row. It holds on to its memory, so a
/// steady step allocates nothing.
class OccurrenceSorter {
 public:
  /// The result is valid until the next call. Each row's slot is the row itself.
  [[nodiscard]] SortedGradients sort(const StoreGradients& input, RowShare share = {});

 private:
  std::int64_t collect(const StoreGradients& input, RowShare share);
  void insertion_sort(std::int64_t count);
  void radix_sort(std::int64_t count, std::int64_t row_count);
  std::int64_t find_rows(std::int64_t count);

  // Only ever grown, since resizing a vector writes its new elements.
  std::vector<Occurrence> occurrences_;
  std::vector<Occurrence> spare_;
  std::vector<const float*> vectors_;
  std::vector<std::uint32_t> digit_counts_;
  std::vector<DistinctRow> rows_;
};

// How a launch is cut up for threads. A sum is never cut: an output vector has one task, and so has
// a row with all its gradients. Results are therefore the same on any number of threads.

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
