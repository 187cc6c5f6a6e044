#include "shardsim/kernels/cpu/lookup_launch.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "shardsim/kernels/lookup_shapes.h"
#include "shardsim/kernels/lookup_work.h"

namespace shardsim::cpu {
namespace {

/// A batch as its work keeps it, with the runs grouped by store and otherwise in their order.
class LaunchedBatch {
 public:
  explicit LaunchedBatch(const LookupBatch& batch)
      : stores_(batch.stores),
        run_ends_(batch.stores.size()),
        runs_(batch.runs.size()),
        ids_{batch.offsets.span().data(), batch.rows.span().data(), batch.weights.span().data()} {
    for (const BagRun& run : batch.runs) ++run_ends_[run.store];
    std::exclusive_scan(run_ends_.begin(), run_ends_.end(), run_ends_.begin(), std::int64_t{0});
    for (const BagRun& run : batch.runs) runs_[run_ends_[run.store]++] = run;
  }

  [[nodiscard]] std::int64_t store_count() const { return count_of(stores_); }
  [[nodiscard]] std::span<const BagRun> runs() const { return runs_; }
  [[nodiscard]] const IdArrays& ids() const { return ids_; }
  [[nodiscard]] const RowAccessor& accessor(std::int64_t store) const {
    return stores_[store]->accessor();
  }
  [[nodiscard]] StoreGradients gradients_of(std::int64_t store, const float* gradients) const {
    return {runs_of(store), ids_, gradients, stores_[store]->row_count(), stores_[store]->width()};
  }

  /// Checks what only work can read, and makes missing rows. It comes before any arithmetic, so a
  /// bad batch changes no value.
  void prepare(StoreUse use) const {
    for (const BagRun& run : runs_) {
      RowStore& store = *stores_[run.store];
      require_bags_tile_ids(run, store, ids_.offsets);
      const std::span rows(ids_.rows + run.ids.begin, ids_.rows + run.ids.end);
      if (use == StoreUse::SizesOnly) {
        store.require_rows_or_none(rows);
      } else {
        store.hold(rows);
      }
    }
  }

 private:
  [[nodiscard]] std::span<const BagRun> runs_of(std::int64_t store) const {
    return {runs_.data() + (store == 0 ? 0 : run_ends_[store - 1]),
            runs_.data() + run_ends_[store]};
  }

  std::vector<std::shared_ptr<RowStore>> stores_;
  std::vector<std::int64_t> run_ends_;
  std::vector<BagRun> runs_;
  IdArrays ids_;
};

class RoutineKernel final : public LookupKernel {
 public:
  explicit RoutineKernel(LookupRoutines routines) : routines_(routines) {}

  void forward(Stream& stream, const LookupBatch& batch,
               const Tensor<float>& output) const override {
    Work work = declare_forward(batch, output);
    work.run = [in = LaunchedBatch(batch), routine = routines_.forward,
                out = output.span().data()] {
      in.prepare(StoreUse::Read);
      for (const BagRun& run : in.runs()) routine(in.accessor(run.store), run, in.ids(), out);
    };
    stream.enqueue(std::move(work));
  }

  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    Work work = declare_backward_update(batch, gradients, steps);
    work.run = [in = LaunchedBatch(batch), routine = routines_.update, steps,
                values = gradients.span().data()] {
      in.prepare(StoreUse::Update);
      for (std::int64_t store = 0; store < in.store_count(); ++store) {
        const StoreGradients input = in.gradients_of(store, values);
        if (!input.runs.empty()) routine(in.accessor(store), input, steps[store]);
      }
    };
    stream.enqueue(std::move(work));
  }

  void row_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                     const std::vector<RowGradients>& results) const override {
    Work work = declare_row_gradients(batch, gradients, results);
    std::vector<std::pair<std::span<std::int64_t>, std::span<float>>> outputs;
    outputs.reserve(results.size());
    for (const RowGradients& result : results) {
      outputs.emplace_back(result.rows.span(), result.vectors.span());
    }
    work.run = [in = LaunchedBatch(batch), routine = routines_.row_gradients,
                out = std::move(outputs), values = gradients.span().data()] {
      in.prepare(StoreUse::SizesOnly);
      for (std::int64_t store = 0; store < in.store_count(); ++store) {
        const auto [rows, vectors] = out[store];
        const StoreGradients input = in.gradients_of(store, values);
        const std::int64_t count = routine(input, rows.data(), vectors.data());
        std::fill(rows.begin() + count, rows.end(), kNoRow);
        std::fill(vectors.begin() + count * input.width, vectors.end(), 0.0F);
      }
    };
    stream.enqueue(std::move(work));
  }

  void weight_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                        const Tensor<float>& result) const override {
    Work work = declare_weight_gradients(batch, gradients, result);
    work.run = [in = LaunchedBatch(batch), routine = routines_.weight_gradients,
                values = gradients.span().data(), out = result.span().data()] {
      in.prepare(StoreUse::Read);
      for (const BagRun& run : in.runs()) {
        if (run.weighted) routine(in.accessor(run.store), run, in.ids(), values, out);
      }
    };
    stream.enqueue(std::move(work));
  }

 private:
  LookupRoutines routines_;
};

}  // namespace

std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines) {
  return std::make_shared<RoutineKernel>(routines);
}

}  // namespace shardsim::cpu
