#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/kernels/cuda/lookup/team.cuh"
#include "shardsim/kernels/lookup_work.h"

// What a GPU's two lookup kernels share: checking operands, making missing rows, and describing all
// the tables to one launch. All arithmetic is in their own routines, so that comparing the two
// means something.
namespace shardsim::SHARDSIM_GPU::table_lookup {

using namespace quads;

/// A run, and what the runs before it have of each thing that a launch may be spread over.
struct RunPlace : BagRun {
  std::int64_t row_count = 0;  ///< Of its store.
  std::int64_t first_id = 0;
  std::int64_t first_vector = 0;
  std::int64_t first_element = 0;
  std::int64_t first_warp = 0;
  int team_size = 0;
  int vectors_per_team = 0;
};

/// An id, by its place in the batch's rows, and where its vector starts.
struct IdPlace {
  const RunPlace* run;
  std::int64_t id;
  std::int64_t vector_offset;
};

/// A LookupBatch as kernels see it. The runs are grouped by store, and otherwise in their order.
/// After them comes an empty one, whose starts are the totals.
struct DeviceBatch {
  Span<const RunPlace> runs;
  Span<const RowAccessor> stores;
  Span<const std::int64_t> offsets;
  Span<const std::int64_t> rows;
  Span<const float> weights;

  [[nodiscard]] __device__ const RunPlace& run_with(std::int64_t RunPlace::*start,
                                                    std::int64_t position) const {
    return in_place(runs, owner_of(position, runs, start));
  }
  /// Also takes the run's vector count, and then gives the end of its ids.
  [[nodiscard]] __device__ std::int64_t first_id_of(const BagRun& run, std::int64_t vector) const {
    return run.pooled ? offsets.load(run.bags.begin + vector) : run.ids.begin + vector;
  }
  /// `position` counts through the ids of all the runs.
  [[nodiscard]] __device__ IdPlace id_at(std::int64_t position) const {
    const RunPlace& run = run_with(&RunPlace::first_id, position);
    std::int64_t vector = position - run.first_id;
    const std::int64_t id = run.ids.begin + vector;
    if (run.pooled) {
      const Span<const std::int64_t> starts = offsets.part(run.bags.begin, run.bags.size());
      vector = place_holding(id, starts.size(), [&](std::int64_t i) { return starts.load(i); });
    }
    return {&run, id, run.vector_offset + vector * run.vector_stride};
  }
};

/// A batch whose offsets and rows are legal, with the host's copy of its descriptions.
struct CheckedBatch {
  DeviceBatch device;
  std::vector<RunPlace> runs;
  std::vector<RowAccessor> stores;
  std::vector<std::int64_t> id_counts;  ///< By store.

  [[nodiscard]] const RunPlace& totals() const { return runs.back(); }
};

/// RowGradients as kernels see them.
struct GradientList {
  Span<std::int64_t> rows;
  Span<float> vectors;
};

template <typename Weight>
__device__ __forceinline__ Span<Weight> weights_of(const RowAccessor& store) {
  return {store.weights_at<Weight>(0), store.slot_count * store.width};
}
__device__ __forceinline__ Span<float> momentum1_of(const RowAccessor& store, std::int64_t slot) {
  const std::int64_t width = store.momentum1_width;
  return Span<float>(store.momentum1, store.slot_count * width).part(slot * width, width);
}
__device__ __forceinline__ Span<float> exp_avg_sq_of(const RowAccessor& store, std::int64_t slot) {
  const std::int64_t width = store.exp_avg_sq_width;
  return Span<float>(store.exp_avg_sq, store.slot_count * width).part(slot * width, width);
}

/// They are called with stores that hold the rows named.
struct LookupRoutines {
  void (*forward)(Launcher& gpu, const CheckedBatch& batch, Span<float> output);
  void (*update)(Launcher& gpu, const CheckedBatch& batch, Span<const float> gradients,
                 Span<const StoreStep> steps);
  void (*row_gradients)(Launcher& gpu, const CheckedBatch& batch, Span<const float> gradients,
                        const std::vector<GradientList>& results);
  void (*weight_gradients)(Launcher& gpu, const CheckedBatch& batch, Span<const float> gradients,
                           Span<float> result);
};

[[nodiscard]] std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines);

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
