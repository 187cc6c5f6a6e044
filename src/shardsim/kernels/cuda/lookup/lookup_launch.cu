#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"
#include "shardsim/kernels/lookup_work.h"

namespace shardsim::SHARDSIM_GPU::table_lookup {
namespace {

/// Reports the number of a run that the host's own checks would refuse.
__global__ void check_runs(DeviceBatch batch, std::int64_t id_count, std::int64_t vector_count,
                           FirstFault fault) {
  for (const std::int64_t position : thread_items(id_count)) {
    const std::int64_t number = owner_of(position, batch.runs, &RunPlace::first_id);
    const RunPlace& run = in_place(batch.runs, number);
    const std::int64_t row = batch.rows.load(run.ids.begin + position - run.first_id);
    if (row < kNoRow || row >= run.row_count) fault.report(number);
  }
  for (const std::int64_t position : thread_items(vector_count)) {
    const std::int64_t number = owner_of(position, batch.runs, &RunPlace::first_vector);
    const RunPlace& run = in_place(batch.runs, number);
    const std::int64_t vector = position - run.first_vector;
    const Range ids{batch.first_id_of(run, vector), batch.first_id_of(run, vector + 1)};
    if (ids.begin > ids.end || (vector == 0 && ids.begin != run.ids.begin) ||
        (vector == run.vector_count() - 1 && ids.end != run.ids.end)) {
      fault.report(number);
    }
  }
}

/// A team takes several short bags, or it would never have enough rows on their way from memory.
int vectors_per_team_of(const BagRun& run) {
  constexpr std::int64_t kIdsPerTeam = 16;
  const std::int64_t vectors =
      kIdsPerTeam * run.vector_count() / std::max<std::int64_t>(run.ids.size(), 1);
  return static_cast<int>(std::clamp<std::int64_t>(vectors, 1, kIdsPerTeam));
}

std::vector<RunPlace> place_runs(const LookupBatch& batch) {
  std::vector<BagRun> runs = batch.runs;
  std::stable_sort(runs.begin(), runs.end(),
                   [](const BagRun& a, const BagRun& b) { return a.store < b.store; });
  std::vector<RunPlace> places;
  places.reserve(runs.size() + 1);
  RunPlace next;
  for (const BagRun& run : runs) {
    const RowStore& store = *batch.stores[run.store];
    // Kernels count columns in 32 bits, and may count a tile past the end.
    require_within("columns of a table on a GPU", {0, store.width()}, std::int64_t{1} << 30);
    RunPlace& place = places.emplace_back(next);
    static_cast<BagRun&>(place) = run;
    place.row_count = store.row_count();
    place.team_size = team_size_for(store.width(), 1);
    place.vectors_per_team = vectors_per_team_of(run);
    const int vectors_per_warp = kWarpSize / place.team_size * place.vectors_per_team;
    next.first_id += run.ids.size();
    next.first_vector += run.vector_count();
    next.first_element += run.vector_count() * store.width();
    next.first_warp += units_covering(run.vector_count(), vectors_per_warp);
  }
  places.push_back(next);
  return places;
}

/// A batch as its work keeps it.
class LaunchedBatch {
 public:
  explicit LaunchedBatch(const LookupBatch& batch)
      : stores_(batch.stores),
        runs_(place_runs(batch)),
        tensors_{.offsets = span_of(batch.offsets),
                 .rows = span_of(batch.rows),
                 .weights = span_of(batch.weights)} {}

  /// Checks what only work can read, and makes missing rows. It comes before any arithmetic, so a
  /// bad batch changes no value, and the kernels that follow need no checks and are not waited for.
  [[nodiscard]] CheckedBatch prepare(Launcher& gpu, StoreUse use) const {
    CheckedBatch batch{.device = tensors_, .runs = runs_};
    batch.device.runs = gpu.upload(runs_);
    check(gpu, batch);
    if (use != StoreUse::SizesOnly) hold_rows(gpu);
    batch.id_counts.resize(stores_.size());
    for (const BagRun& run : runs()) batch.id_counts[run.store] += run.ids.size();
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      // Another stream may be changing a store that this work has not declared.
      const bool is_used = use != StoreUse::SizesOnly && batch.id_counts[i] > 0;
      batch.stores.push_back(is_used ? stores_[i]->accessor()
                                     : RowAccessor{.row_count = stores_[i]->row_count(),
                                                   .width = stores_[i]->width()});
    }
    batch.device.stores = gpu.upload(batch.stores);
    return batch;
  }

 private:
  [[nodiscard]] std::span<const RunPlace> runs() const { return {runs_.data(), runs_.size() - 1}; }

  void check(Launcher& gpu, const CheckedBatch& batch) const {
    const RunPlace& totals = batch.totals();
    if (totals.first_vector == 0) return;
    const FirstFault fault = gpu.watch();
    gpu.launch("check_runs", check_runs,
               gpu.grid_for(std::max(totals.first_id, totals.first_vector)), batch.device,
               totals.first_id, totals.first_vector, fault);
    const auto number = gpu.first(fault);
    if (!number) return;
    const BagRun& run = runs_[*number];
    const RowStore& store = *stores_[run.store];
    require_bags_tile_ids(run, store, gpu.read(tensors_.offsets).data());
    store.require_rows_or_none(gpu.read(tensors_.rows.part(run.ids.begin, run.ids.size())));
    fail_assertion("the host refuses the run that the GPU refused", __FILE__, __LINE__);
  }

  void hold_rows(Launcher& gpu) const {
    std::vector<std::int64_t> rows;
    for (const BagRun& run : runs()) {
      RowStore& store = *stores_[run.store];
      if (!store.sparse() || run.ids.size() == 0) continue;
      if (rows.empty()) {
        rows = gpu.read(tensors_.rows);
        gpu.wait();
      }
      store.hold(std::span(rows).subspan(run.ids.begin, run.ids.size()));
    }
  }

  std::vector<std::shared_ptr<RowStore>> stores_;
  std::vector<RunPlace> runs_;
  DeviceBatch tensors_;
};

std::vector<StoreStep> with_corrections(const std::vector<UpdateStep>& steps) {
  std::vector<StoreStep> corrected;
  corrected.reserve(steps.size());
  for (const UpdateStep& step : steps) corrected.push_back(with_bias_corrections(step));
  return corrected;
}

class RoutineKernel final : public LookupKernel {
 public:
  explicit RoutineKernel(LookupRoutines routines) : routines_(routines) {}

  void forward(Stream& stream, const LookupBatch& batch,
               const Tensor<float>& output) const override {
    launch(stream, declare_forward(batch, output), batch, StoreUse::Read, routines_.forward,
           span_of(output));
  }

  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    const auto update = [routine = routines_.update, values = span_of(gradients),
                         corrected = with_corrections(steps)](Launcher& gpu,
                                                              const CheckedBatch& checked) {
      routine(gpu, checked, values, gpu.upload(corrected));
    };
    launch(stream, declare_backward_update(batch, gradients, steps), batch, StoreUse::Update,
           update);
  }

  void row_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                     const std::vector<RowGradients>& results) const override {
    std::vector<GradientList> lists;
    lists.reserve(results.size());
    for (const RowGradients& result : results) {
      lists.push_back({span_of(result.rows), span_of(result.vectors)});
    }
    launch(stream, declare_row_gradients(batch, gradients, results), batch, StoreUse::SizesOnly,
           routines_.row_gradients, span_of(gradients), lists);
  }

  void weight_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                        const Tensor<float>& result) const override {
    launch(stream, declare_weight_gradients(batch, gradients, result), batch, StoreUse::Read,
           routines_.weight_gradients, span_of(gradients), span_of(result));
  }

 private:
  template <typename Routine, typename... Operands>
  static void launch(Stream& stream, Work work, const LookupBatch& batch, StoreUse use,
                     const Routine& routine, const Operands&... operands) {
    enqueue(stream, std::move(work),
            [launched = LaunchedBatch(batch), use, routine, operands...](Launcher& gpu) {
              routine(gpu, launched.prepare(gpu, use), operands...);
            });
  }

  LookupRoutines routines_;
};

}  // namespace

std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines) {
  return std::make_shared<RoutineKernel>(routines);
}

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
