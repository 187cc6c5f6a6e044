#include "shardsim/kernels/cpu/lookup_launch.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "shardsim/kernels/cpu/bounds_simd.h"
#include "shardsim/kernels/lookup_work.h"

namespace shardsim::cpu {
namespace {

class RoutineKernel final : public LookupKernel {
 public:
  explicit RoutineKernel(LookupRoutines routines) : routines_(routines) {}

  void forward(Stream& stream, const LookupBatch& batch,
               const Tensor<float>& output) const override {
    Work work = declare_forward(batch, output);
    work.run = [in = LaunchedBatch(batch), routine = routines_.forward,
                out = output.span().data()] {
      in.prepare(StoreUse::Read);
      routine(in, out);
    };
    stream.enqueue(std::move(work));
  }

  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    Work work = declare_backward_update(batch, gradients, steps);
    work.run = [in = LaunchedBatch(batch), routine = routines_.update, steps,
                values = gradients.span().data()] {
      in.prepare(StoreUse::Update);
      routine(in, values, steps);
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

bool bags_tile_ids(const BagRun& run, const std::int64_t* offsets) {
  if (!run.pooled || run.bags.size() == 0) return true;
  const std::span own(offsets + run.bags.begin, offsets + run.bags.end + 1);
  return Range{own.front(), own.back()} == run.ids && offsets_ascend(own);
}

}  // namespace

LaunchedBatch::LaunchedBatch(const LookupBatch& batch)
    : stores_(batch.stores),
      run_ends_(batch.stores.size()),
      runs_(batch.runs.size()),
      ids_{batch.offsets.span().data(), batch.rows.span().data(), batch.weights.span().data()} {
  for (const BagRun& run : batch.runs) ++run_ends_[run.store];
  std::exclusive_scan(run_ends_.begin(), run_ends_.end(), run_ends_.begin(), std::int64_t{0});
  for (const BagRun& run : batch.runs) runs_[run_ends_[run.store]++] = run;
}

StoreGradients LaunchedBatch::gradients_of(std::int64_t store, const float* gradients) const {
  const std::span own(runs_.data() + (store == 0 ? 0 : run_ends_[store - 1]),
                      runs_.data() + run_ends_[store]);
  return {own, ids_, gradients, stores_[store]->row_count(), stores_[store]->width()};
}

void LaunchedBatch::prepare(StoreUse use) const {
  for (const BagRun& run : runs_) {
    RowStore& store = *stores_[run.store];
    const std::span rows(ids_.rows + run.ids.begin, ids_.rows + run.ids.end);
    if (!bags_tile_ids(run, ids_.offsets) || !rows_are_within(rows, store.row_count())) {
      // The slower checks find the fault, and name it.
      require_bags_tile_ids(run, store, ids_.offsets);
      store.require_rows_or_none(rows);
      throw InvariantError("the fast and the slow check of a lookup's bags disagree");
    }
    if (use != StoreUse::SizesOnly && store.sparse()) store.hold(rows);
  }
}

std::shared_ptr<const LookupKernel> make_lookup_kernel(LookupRoutines routines) {
  return std::make_shared<RoutineKernel>(routines);
}

}  // namespace shardsim::cpu
