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

  /// Or kNoRow.
  [[nodiscard]] __device__ bool has_row(std::int64_t row) const {
    return kNoRow <= row && row < row_count;
  }
};

/// An id, by its place in the batch's rows, and where its vector starts.
struct IdPlace {
  const RunPlace* run;
  std::int64_t id;
  std::int64_t vector_offset;
};

/// The first number of a lookup's GpuFault.
enum BatchFault : std::uint8_t { kRowOutside, kUntiledRun, kReversedBag };

/// A LookupBatch as kernels see it. The stores are sorted by the size of their teams. The runs are
/// grouped by store, and otherwise in their order. After them comes an empty one, whose starts are
/// the totals. Its offsets and rows are unchecked.
struct DeviceBatch {
  Span<const RunPlace> runs;
  Span<const RowAccessor> stores;
  Span<const std::int64_t> offsets;
  Span<const std::int64_t> rows;
  Span<const float> weights;
  LateFault fault;

  [[nodiscard]] __device__ const RunPlace& run_with(std::int64_t RunPlace::*start,
                                                    std::int64_t position) const {
    return runs[owner_of(position, runs, start)];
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

  // These report what the host's own checks would refuse, and then give false.

  [[nodiscard]] __device__ __forceinline__ bool accepts_row(const RunPlace& run,
                                                            std::int64_t row) const {
    if (run.has_row(row)) return true;
    fault.report(stores[run.store].table_name, kRowOutside, row, run.row_count);
    return false;
  }
  /// A bag may also be outside its run through another's fault, which is that one's to report.
  [[nodiscard]] __device__ __forceinline__ bool accepts_bag(const RunPlace& run,
                                                            std::int64_t vector) const {
    const Range ids{first_id_of(run, vector), first_id_of(run, vector + 1)};
    if ((vector == 0 && ids.begin != run.ids.begin) ||
        (vector == run.vector_count() - 1 && ids.end != run.ids.end)) {
      fault.report(stores[run.store].table_name, kUntiledRun, run.ids.begin, run.ids.end,
                   first_id_of(run, 0), first_id_of(run, run.vector_count()));
    } else if (ids.begin > ids.end) {
      fault.report(stores[run.store].table_name, kReversedBag, run.bags.begin + vector, ids.begin,
                   ids.end);
    } else {
      return run.ids.begin <= ids.begin && ids.end <= run.ids.end;
    }
    return false;
  }
  /// Each thread of a launch takes its share of these vectors, counted through all the runs.
  __device__ void check_bags(std::int64_t vector_count) const {
    for (const std::int64_t position : thread_items(vector_count)) {
      const RunPlace& run = run_with(&RunPlace::first_vector, position);
      static_cast<void>(accepts_bag(run, position - run.first_vector));
    }
  }
};

/// A batch on the GPU, with the host's copy of its descriptions.
struct PlacedBatch {
  DeviceBatch device;
  std::vector<RunPlace> runs;
  std::vector<RowAccessor> stores;
  std::vector<std::int64_t> id_counts;  ///< By store.

  [[nodiscard]] const RunPlace& totals() const { return runs.back(); }
};

/// Reports any illegal offset or row, for kernels that only ask whether a fault is raised. The
/// others check as they go, which saves a pass over the ids.
void check_batch(Launcher& gpu, const PlacedBatch& batch);

/// `store.slot_of(row)`, for a row of the batch.
__device__ __forceinline__ std::int64_t slot_of(const RowAccessor& store, std::int64_t row) {
  if (!store.indexed()) return row;
  const RowIndexView index{&Span(store.index.entries, 1)[0], store.index.bits};
  return index.entries[index.position_of(row)].slot;
}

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
  void (*forward)(Launcher& gpu, const PlacedBatch& batch, Span<float> output);
  void (*update)(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                 Span<const StoreStep> steps);
  void (*row_gradients)(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                        const std::vector<GradientList>& results);
  void (*weight_gradients)(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                           Span<float> result);
};

[[nodiscard]] std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines);

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
