#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"
#include "shardsim/kernels/lookup_work.h"

namespace shardsim::SHARDSIM_GPU::table_lookup {
namespace {

[[noreturn]] void refuse_batch(const GpuFault& fault) {
  const std::int64_t* const n = fault.numbers;
  if (n[0] == kUntiledRun) refuse_untiled_run(fault.subject, {n[1], n[2]}, {n[3], n[4]});
  if (n[0] == kReversedBag) refuse_reversed_bag(fault.subject, n[1], {n[2], n[3]});
  refuse_row(fault.subject, n[1], n[2]);
}

__global__ void check_runs(DeviceBatch batch, std::int64_t id_count, std::int64_t vector_count) {
  for (const std::int64_t position : thread_items(id_count)) {
    const RunPlace& run = batch.run_with(&RunPlace::first_id, position);
    static_cast<void>(
        batch.accepts_row(run, batch.rows.load(run.ids.begin + position - run.first_id)));
  }
  batch.check_bags(vector_count);
}

/// A team takes several short bags, or it would never have enough rows on their way from memory.
int vectors_per_team_of(const BagRun& run) {
  constexpr std::int64_t kIdsPerTeam = 16;
  const std::int64_t vectors =
      kIdsPerTeam * run.vector_count() / std::max<std::int64_t>(run.ids.size(), 1);
  return static_cast<int>(std::clamp<std::int64_t>(vectors, 1, kIdsPerTeam));
}

/// The positions of the batch's stores, narrow ones first, so that those which share a size of team
/// are neighbours in a sort of rows.
std::vector<std::int32_t> order_of_stores(const LookupBatch& batch) {
  std::vector<std::int32_t> order(batch.stores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto team_of = [&](std::int32_t i) { return row_team_size(batch.stores[i]->width()); };
  std::stable_sort(order.begin(), order.end(),
                   [&](std::int32_t a, std::int32_t b) { return team_of(a) < team_of(b); });
  return order;
}

template <typename T>
std::vector<T> in_order(const std::vector<T>& values, const std::vector<std::int32_t>& order) {
  std::vector<T> ordered;
  ordered.reserve(order.size());
  for (const std::int32_t position : order) ordered.push_back(values[position]);
  return ordered;
}

std::vector<RunPlace> place_runs(std::vector<BagRun> runs, const std::vector<std::int32_t>& order,
                                 const std::vector<std::shared_ptr<RowStore>>& stores) {
  std::vector<std::int32_t> new_positions(order.size());
  for (std::int32_t i = 0; i < count_of(order); ++i) new_positions[order[i]] = i;
  for (BagRun& run : runs) run.store = new_positions[run.store];
  std::stable_sort(runs.begin(), runs.end(),
                   [](const BagRun& a, const BagRun& b) { return a.store < b.store; });
  std::vector<RunPlace> places;
  places.reserve(runs.size() + 1);
  RunPlace next;
  for (const BagRun& run : runs) {
    const RowStore& store = *stores[run.store];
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
      : order_(order_of_stores(batch)),
        stores_(in_order(batch.stores, order_)),
        runs_(place_runs(batch.runs, order_, stores_)),
        tensors_{.offsets = span_of(batch.offsets),
                 .rows = span_of(batch.rows),
                 .weights = span_of(batch.weights)} {}

  [[nodiscard]] const std::vector<std::int32_t>& order() const { return order_; }

  /// Only sparse stores make it wait for the GPU.
  [[nodiscard]] PlacedBatch prepare(Launcher& gpu, StoreUse use) const {
    PlacedBatch batch{.device = tensors_, .runs = runs_};
    batch.id_counts.resize(stores_.size());
    for (const BagRun& run : runs()) batch.id_counts[run.store] += run.ids.size();
    const std::vector<RowIndex> indexes =
        use == StoreUse::SizesOnly ? std::vector<RowIndex>() : hold_rows(gpu);
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      // Another stream may be changing a store that this work has not declared.
      const bool is_used = use != StoreUse::SizesOnly && batch.id_counts[i] > 0;
      RowAccessor& store =
          batch.stores.emplace_back(is_used ? stores_[i]->accessor() : stores_[i]->sizes());
      if (!store.indexed()) continue;
      store.index = {gpu.upload(to_vector(indexes[i].entries())).data(), indexes[i].view().bits};
    }
    batch.device.runs = gpu.upload(runs_);
    batch.device.stores = indexes.empty() ? gpu.constant(batch.stores) : gpu.upload(batch.stores);
    batch.device.fault = gpu.watch_later(refuse_batch);
    return batch;
  }

 private:
  [[nodiscard]] std::span<const RunPlace> runs() const { return {runs_.data(), runs_.size() - 1}; }

  /// Makes the missing rows of sparse stores, and gives for each store an index of this batch's
  /// rows alone. Empty if no sparse store has ids.
  std::vector<RowIndex> hold_rows(Launcher& gpu) const {
    std::vector<RowIndex> indexes;
    std::vector<std::int64_t> all_rows;
    for (const BagRun& run : runs()) {
      RowStore& store = *stores_[run.store];
      if (!store.sparse() || run.ids.size() == 0) continue;
      if (indexes.empty()) {
        indexes.resize(stores_.size());
        all_rows = gpu.read(tensors_.rows);
      }
      const auto rows = part_of(std::span(all_rows), run.ids);
      store.hold(rows);
      RowIndex& index = indexes[run.store];
      for (const std::int64_t row : rows) {
        if (row == kNoRow || index.find(row) != kNoRow) continue;
        index.insert({row, store.accessor().slot_of(row)});
      }
    }
    return indexes;
  }

  std::vector<std::int32_t> order_;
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
    Work work = declare_forward(batch, output);
    launch(stream, std::move(work), LaunchedBatch(batch), StoreUse::Read, routines_.forward,
           span_of(output));
  }

  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    Work work = declare_backward_update(batch, gradients, steps);
    LaunchedBatch launched(batch);
    const auto update = [routine = routines_.update, values = span_of(gradients),
                         corrected = with_corrections(in_order(steps, launched.order()))](
                            Launcher& gpu, const PlacedBatch& placed) {
      routine(gpu, placed, values, gpu.upload(corrected));
    };
    launch(stream, std::move(work), std::move(launched), StoreUse::Update, update);
  }

  void row_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                     const std::vector<RowGradients>& results) const override {
    Work work = declare_row_gradients(batch, gradients, results);
    LaunchedBatch launched(batch);
    std::vector<GradientList> lists;
    lists.reserve(results.size());
    for (const std::int32_t store : launched.order()) {
      lists.push_back({span_of(results[store].rows), span_of(results[store].vectors)});
    }
    launch(stream, std::move(work), std::move(launched), StoreUse::SizesOnly,
           routines_.row_gradients, span_of(gradients), lists);
  }

  void weight_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                        const Tensor<float>& result) const override {
    Work work = declare_weight_gradients(batch, gradients, result);
    launch(stream, std::move(work), LaunchedBatch(batch), StoreUse::Read,
           routines_.weight_gradients, span_of(gradients), span_of(result));
  }

 private:
  template <typename Routine, typename... Operands>
  static void launch(Stream& stream, Work work, LaunchedBatch batch, StoreUse use,
                     const Routine& routine, const Operands&... operands) {
    enqueue(stream, std::move(work),
            [launched = std::move(batch), use, routine, operands...](Launcher& gpu) {
              routine(gpu, launched.prepare(gpu, use), operands...);
            });
  }

  LookupRoutines routines_;
};

}  // namespace

void check_batch(Launcher& gpu, const PlacedBatch& batch) {
  const RunPlace& totals = batch.totals();
  gpu.launch("check_runs", check_runs, gpu.grid_for(std::max(totals.first_id, totals.first_vector)),
             batch.device, totals.first_id, totals.first_vector);
}

std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines) {
  return std::make_shared<RoutineKernel>(routines);
}

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
