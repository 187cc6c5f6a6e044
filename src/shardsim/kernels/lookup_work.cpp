#include "shardsim/kernels/lookup_work.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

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

/// Declares the batch's tensors, and the stores that some run reads.
Work declare_batch(const char* label, const LookupBatch& batch, StoreUse use) {
  Work work{.label = label};
  work.reads.reserve(batch.stores.size() + 4);
  work.reads = {batch.offsets.region(), batch.rows.region(), batch.weights.region()};
  if (use == StoreUse::SizesOnly) return work;
  std::vector<bool> is_read(batch.stores.size());
  for (const BagRun& run : batch.runs) is_read[run.store] = true;
  for (std::size_t i = 0; i < batch.stores.size(); ++i) {
    if (!is_read[i]) continue;
    const bool changes = use == StoreUse::Update || batch.stores[i]->sparse();
    (changes ? work.writes : work.reads).push_back(batch.stores[i]->region());
  }
  return work;
}

/// There is a result for each store, with room for all its rows. Call `require_runs_fit` first.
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

void require_bags_tile_ids(const BagRun& run, const RowStore& store, const std::int64_t* offsets) {
  if (!run.pooled || run.bags.size() == 0) return;
  const std::int64_t* first = offsets + run.bags.begin;
  const std::int64_t* last = offsets + run.bags.end;
  if (*first != run.ids.begin || *last != run.ids.end) {
    refuse_untiled_run(store.table_name(), run.ids, {*first, *last});
  }
  const std::int64_t* drop = std::is_sorted_until(first, last + 1);
  if (drop <= last) refuse_reversed_bag(store.table_name(), drop - 1 - offsets, {drop[-1], *drop});
}

void refuse_untiled_run(std::string_view table, Range run_ids, Range bag_ids) {
  throw ShapeError(fmt::format("table {:?}: a run has ids {} to {}, but its bags have ids {} to {}",
                               table, run_ids.begin, run_ids.end, bag_ids.begin, bag_ids.end));
}

void refuse_reversed_bag(std::string_view table, std::int64_t bag, Range ids) {
  throw ShapeError(fmt::format("table {:?}: bag {} begins at id {} and ends at id {}", table, bag,
                               ids.begin, ids.end));
}

StoreStep with_bias_corrections(const UpdateStep& step) {
  if (!traits_of(step.optimizer.type).uses.betas) return {step};
  const auto correction = [&](double beta) {
    return static_cast<float>(1 - std::pow(beta, static_cast<double>(step.number)));
  };
  return {step, correction(step.optimizer.beta1), correction(step.optimizer.beta2)};
}

Work declare_forward(const LookupBatch& batch, const Tensor<float>& output) {
  require_runs_fit(batch, output);
  Work work = declare_batch("lookup", batch, StoreUse::Read);
  work.writes.push_back(output.region());
  return work;
}

Work declare_backward_update(const LookupBatch& batch, const Tensor<float>& gradients,
                             const std::vector<UpdateStep>& steps) {
  require_runs_fit(batch, gradients);
  require_steps_fit(batch, steps);
  Work work = declare_batch("backward and update", batch, StoreUse::Update);
  work.reads.push_back(gradients.region());
  return work;
}

Work declare_row_gradients(const LookupBatch& batch, const Tensor<float>& gradients,
                           const std::vector<RowGradients>& results) {
  require_runs_fit(batch, gradients);
  require_results_fit(batch, results);
  Work work = declare_batch("row gradients", batch, StoreUse::SizesOnly);
  work.reads.push_back(gradients.region());
  for (const RowGradients& result : results) {
    work.writes.insert(work.writes.end(), {result.rows.region(), result.vectors.region()});
  }
  return work;
}

Work declare_weight_gradients(const LookupBatch& batch, const Tensor<float>& gradients,
                              const Tensor<float>& result) {
  require_runs_fit(batch, gradients);
  require_size("weight gradients", result.size(), batch.rows.size());
  Work work = declare_batch("weight gradients", batch, StoreUse::Read);
  work.reads.push_back(gradients.region());
  work.writes.push_back(result.region());
  return work;
}

}  // namespace shardsim
