#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/kernels/lookup_work.h"
#include "shardsim/kernels/row_accessor.h"

// What the CPU's two lookup kernels share: checking operands, declaring regions and making missing
// rows. All arithmetic is in their own routines, so that comparing the two means something.
namespace shardsim::cpu {

/// A LookupBatch's tensors, as work sees them.
struct IdArrays {
  const std::int64_t* offsets = nullptr;
  const std::int64_t* rows = nullptr;
  const float* weights = nullptr;

  /// The ids that make up one of the run's vectors.
  [[nodiscard]] Range ids_of(const BagRun& run, std::int64_t vector) const {
    if (!run.pooled) return {run.ids.begin + vector, run.ids.begin + vector + 1};
    return {offsets[run.bags.begin + vector], offsets[run.bags.begin + vector + 1]};
  }
};

/// All that a backward pass brings to one store.
struct StoreGradients {
  std::span<const BagRun> runs;
  IdArrays ids;
  const float* gradients = nullptr;
  std::int64_t row_count = 0;
  std::int64_t width = 0;
};

/// A batch as its work keeps it, with the runs grouped by store and otherwise in their order.
class LaunchedBatch {
 public:
  explicit LaunchedBatch(const LookupBatch& batch);

  [[nodiscard]] std::int64_t store_count() const { return count_of(stores_); }
  [[nodiscard]] std::span<const BagRun> runs() const { return runs_; }
  [[nodiscard]] const IdArrays& ids() const { return ids_; }
  /// Work declares no other store, so another stream may be changing those.
  [[nodiscard]] bool uses(std::int64_t store) const {
    return run_ends_[store] > (store == 0 ? 0 : run_ends_[store - 1]);
  }
  /// Requires a store that it uses.
  [[nodiscard]] const RowAccessor& accessor(std::int64_t store) const {
    return stores_[store]->accessor();
  }
  [[nodiscard]] StoreGradients gradients_of(std::int64_t store, const float* gradients) const;

  /// Checks what only work can read, and makes missing rows. It comes before any arithmetic, so a
  /// bad batch changes no value.
  void prepare(StoreUse use) const;

 private:
  std::vector<std::shared_ptr<RowStore>> stores_;
  std::vector<std::int64_t> run_ends_;
  std::vector<BagRun> runs_;
  IdArrays ids_;
};

/// They are called with operands that have been checked, and stores that hold the rows named.
struct LookupRoutines {
  void (*forward)(const LaunchedBatch& batch, float* output);
  void (*update)(const LaunchedBatch& batch, const float* gradients,
                 std::span<const UpdateStep> steps);
  /// Returns the number of rows written.
  std::int64_t (*row_gradients)(const StoreGradients& input, std::int64_t* rows, float* vectors);
  void (*weight_gradients)(const RowAccessor& store, const BagRun& run, const IdArrays& ids,
                           const float* gradients, float* result);
};

[[nodiscard]] std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines);

}  // namespace shardsim::cpu
