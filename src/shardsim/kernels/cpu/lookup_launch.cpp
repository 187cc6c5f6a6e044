#include "shardsim/kernels/cpu/lookup_launch.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "shardsim/kernels/lookup_shapes.h"

namespace shardsim::cpu {
namespace {

enum class StoreUse : std::uint8_t { SizesOnly, Read, Update };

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

  /// Work that declares the batch's tensors, and the stores that some run reads.
  [[nodiscard]] Work declare(const char* label, const LookupBatch& batch, StoreUse use) const {
    Work work{.label = label};
    work.reads.reserve(stores_.size() + 4);
    work.reads = {batch.offsets.region(), batch.rows.region(), batch.weights.region()};
    if (use == StoreUse::SizesOnly) return work;
    for (std::int64_t store = 0; store < store_count(); ++store) {
      if (runs_of(store).empty()) continue;
      const bool changes = use == StoreUse::Update || stores_[store]->sparse();
      (changes ? work.writes : work.reads).push_back(stores_[store]->region());
    }
    return work;
  }

  /// Checks what only work can read, and makes missing rows. It comes before any arithmetic, so a
  /// bad batch changes no value.
  void prepare(StoreUse use) const {
    for (const BagRun& run : runs_) {
      RowStore& store = *stores_[run.store];
      if (run.pooled && run.bags.size() > 0) require_bags_tile_ids(run, store);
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

  void require_bags_tile_ids(const BagRun& run, const RowStore& store) const {
    const std::int64_t* first = ids_.offsets + run.bags.begin;
    const std::int64_t* last = ids_.offsets + run.bags.end;
    if (*first != run.ids.begin || *last != run.ids.end) {
      throw ShapeError(
          fmt::format("table \"{}\": a run has ids {} to {}, but its bags have ids {} to {}",
                      store.table_name(), run.ids.begin, run.ids.end, *first, *last));
    }
    const std::int64_t* drop = std::is_sorted_until(first, last + 1);
    if (drop <= last) {
      throw ShapeError(fmt::format("table \"{}\": bag {} begins at id {} and ends at id {}",
                                   store.table_name(), drop - 1 - ids_.offsets, drop[-1], *drop));
    }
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
    require_runs_fit(batch, output);
    LaunchedBatch launched(batch);
    Work work = launched.declare("lookup", batch, StoreUse::Read);
    work.writes.push_back(output.region());
    work.run = [in = std::move(launched), routine = routines_.forward, out = output.span().data()] {
      in.prepare(StoreUse::Read);
      for (const BagRun& run : in.runs()) routine(in.accessor(run.store), run, in.ids(), out);
    };
    stream.enqueue(std::move(work));
  }

  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    require_runs_fit(batch, gradients);
    require_steps_fit(batch, steps);
    LaunchedBatch launched(batch);
    Work work = launched.declare("backward and update", batch, StoreUse::Update);
    work.reads.push_back(gradients.region());
    work.run = [in = std::move(launched), routine = routines_.update, steps,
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
    require_runs_fit(batch, gradients);
    require_results_fit(batch, results);
    LaunchedBatch launched(batch);
    Work work = launched.declare("row gradients", batch, StoreUse::SizesOnly);
    work.reads.push_back(gradients.region());
    std::vector<std::pair<std::span<std::int64_t>, std::span<float>>> outputs;
    outputs.reserve(results.size());
    for (const RowGradients& result : results) {
      work.writes.insert(work.writes.end(), {result.rows.region(), result.vectors.region()});
      outputs.emplace_back(result.rows.span(), result.vectors.span());
    }
    work.run = [in = std::move(launched), routine = routines_.row_gradients,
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
    require_runs_fit(batch, gradients);
    require_size("weight gradients", result.size(), batch.rows.size());
    LaunchedBatch launched(batch);
    Work work = launched.declare("weight gradients", batch, StoreUse::Read);
    work.reads.push_back(gradients.region());
    work.writes.push_back(result.region());
    work.run = [in = std::move(launched), routine = routines_.weight_gradients,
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
