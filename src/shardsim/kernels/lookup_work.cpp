#include "shardsim/kernels/lookup_work.h"

#include "shardsim/kernels/lookup_shapes.h"

namespace shardsim {
namespace {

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

}  // namespace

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
