#include "shardsim/kernels/lookup_shapes.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/names.h"

namespace shardsim {
namespace {

void require_run_vectors_fit(const BagRun& run, const RowStore& store,
                             const Tensor<float>& vectors) {
  const std::int64_t count = run.vector_count();
  if (count == 0) return;
  __extension__ using Wide = __int128;
  const Wide end = Wide{count - 1} * run.vector_stride + run.vector_offset + store.width();
  const bool apart = count == 1 || run.vector_stride >= store.width();
  if (apart && run.vector_offset >= 0 && end <= vectors.size()) return;
  throw ShapeError(fmt::format(
      "table {:?}: {} vectors of width {}, from element {} and {} apart, do not fit the {} "
      "elements of {}",
      store.table_name(), count, store.width(), run.vector_offset, run.vector_stride,
      vectors.size(), vectors.label()));
}

bool state_serves(StateShape held, StateShape needed) {
  return needed == StateShape::None || needed == held;
}

}  // namespace

void require_runs_fit(const LookupBatch& batch, const Tensor<float>& vectors) {
  for (const auto& store : batch.stores) SHARDSIM_ASSERT(store != nullptr);
  for (const BagRun& run : batch.runs) {
    if (run.store < 0 || run.store >= count_of(batch.stores)) {
      throw ShapeError(fmt::format("a run reads store {}, but the batch has {} stores", run.store,
                                   batch.stores.size()));
    }
    require_within("lookup rows", run.ids, batch.rows.size());
    if (run.weighted && run.ids.size() > 0) {
      require_within("lookup weights", run.ids, batch.weights.size());
    }
    if (run.pooled && run.bags.begin == run.bags.end) {
      require_size("ids of a run without bags", run.ids.size(), 0);
    } else if (run.pooled) {
      require_within("bags of the lookup offsets", run.bags,
                     std::max<std::int64_t>(batch.offsets.size() - 1, 0));
    }
    require_run_vectors_fit(run, *batch.stores[run.store], vectors);
  }
}

void require_steps_fit(const LookupBatch& batch, const std::vector<UpdateStep>& steps) {
  require_size("update steps", count_of(steps), count_of(batch.stores));
  for (std::size_t i = 0; i < steps.size(); ++i) {
    SHARDSIM_ASSERT(steps[i].number >= 1);
    SHARDSIM_ASSERT(steps[i].gradient_divisor > 0);
    const OptimizerState held = batch.stores[i]->state();
    const OptimizerState needed = state_of(steps[i].optimizer.type);
    if (!state_serves(held.momentum1, needed.momentum1) ||
        !state_serves(held.exp_avg_sq, needed.exp_avg_sq)) {
      throw ShapeError(fmt::format("table {:?} does not hold the state that {} needs",
                                   batch.stores[i]->table_name(),
                                   name_of(steps[i].optimizer.type)));
    }
  }
}

void require_results_fit(const LookupBatch& batch, const std::vector<RowGradients>& results) {
  require_size("row gradient results", count_of(results), count_of(batch.stores));
  std::vector<std::int64_t> id_counts(results.size());
  for (const BagRun& run : batch.runs) id_counts[run.store] += run.ids.size();
  for (std::size_t i = 0; i < results.size(); ++i) {
    const RowStore& store = *batch.stores[i];
    const std::int64_t room = results[i].rows.size();
    require_within("rows of row gradients", {0, std::min(store.row_count(), id_counts[i])}, room);
    require_size("vectors of row gradients", results[i].vectors.size(), room * store.width());
  }
}

void require_bags_tile_ids(const BagRun& run, const RowStore& store, const std::int64_t* offsets) {
  if (!run.pooled || run.bags.size() == 0) return;
  const std::int64_t* first = offsets + run.bags.begin;
  const std::int64_t* last = offsets + run.bags.end;
  if (*first != run.ids.begin || *last != run.ids.end) {
    throw ShapeError(
        fmt::format("table {:?}: a run has ids {} to {}, but its bags have ids {} to {}",
                    store.table_name(), run.ids.begin, run.ids.end, *first, *last));
  }
  const std::int64_t* drop = std::is_sorted_until(first, last + 1);
  if (drop <= last) {
    throw ShapeError(fmt::format("table {:?}: bag {} begins at id {} and ends at id {}",
                                 store.table_name(), drop - 1 - offsets, drop[-1], *drop));
  }
}

}  // namespace shardsim
