#include "shardsim/embedding/table_batch.h"

#include <utility>

#include "shardsim/device/host_work.h"
#include "shardsim/embedding/remap_step.h"

namespace shardsim {

TableBatch::TableBatch(std::shared_ptr<const EmbeddingsConfig> config, TableShards shards,
                       const Parts& parts, Tracking tracking, bool frozen)
    : config_(std::move(config)),
      shards_(std::move(shards)),
      tracking_(tracking),
      frozen_(frozen),
      remap_step_(parts.make_remap_step()) {
  for (const bool dense : {false, true}) {
    KernelShare share{.kernel = dense ? parts.dense_kernel : parts.fused_kernel,
                      .store_of_shard = std::vector<std::int32_t>(shards_.size(), -1)};
    for (std::int32_t shard = 0; shard < count_of(shards_); ++shard) {
      if ((table_of(shard).compute_kernel == ComputeKernel::Dense) != dense) continue;
      share.store_of_shard[shard] = static_cast<std::int32_t>(share.shards.size());
      share.shards.push_back(shard);
    }
    if (!share.shards.empty()) shares_.push_back(std::move(share));
  }
}

LookupBatch TableBatch::select(const KernelShare& share, const LocalBatch& batch) const {
  LookupBatch selected{
      .offsets = batch.answer_offsets, .rows = batch.rows, .weights = batch.weights};
  for (const std::int32_t shard : share.shards) {
    selected.stores.push_back(shards_[shard]->working_store());
  }
  selected.runs.reserve(batch.runs.size());
  for (const LocalRun& run : batch.runs) {
    const std::int32_t store = share.store_of_shard[run.bags.store];
    if (store < 0) continue;
    selected.runs.push_back(run.bags);
    selected.runs.back().store = store;
  }
  return selected;
}

std::vector<const LocalBatch*> TableBatch::awaiting_backward() {
  std::erase_if(looked_up_, [](const std::weak_ptr<LocalBatch>& other) {
    return other.expired() || !other.lock()->awaits_backward;
  });
  std::vector<const LocalBatch*> batches;
  batches.reserve(looked_up_.size());
  for (const auto& other : looked_up_) batches.push_back(other.lock().get());
  return batches;
}

void TableBatch::remap(Stream& stream, const StepInfo& step,
                       const std::shared_ptr<LocalBatch>& batch,
                       const std::shared_ptr<std::vector<Eviction>>& evictions) {
  const StepInfo seen{step.step, step.training && !frozen_, step.clock};
  enqueue_remap(stream, *remap_step_, shards_, seen, *batch, awaiting_backward(), evictions);
  batch->awaits_backward = seen.training;
  looked_up_.push_back(batch);
}

void TableBatch::forward(Stream& stream, const LocalBatch& batch,
                         const Tensor<float>& output) const {
  for (const KernelShare& share : shares_) {
    share.kernel->forward(stream, select(share, batch), output);
  }
}

void TableBatch::update(Stream& stream, const LocalBatch& batch, const Tensor<float>& gradients,
                        std::int64_t number, std::int32_t divisor) const {
  for (const KernelShare& share : shares_) {
    std::vector<UpdateStep> steps;
    steps.reserve(share.shards.size());
    for (const std::int32_t shard : share.shards) {
      steps.push_back({shards_[shard]->optimizer(), number, static_cast<float>(divisor)});
    }
    share.kernel->backward_update(stream, select(share, batch), gradients, steps);
  }
  if (tracking_.for_reports || tracking_.for_replica_sync) note_trained_rows(stream, batch);
}

void TableBatch::row_gradients(Stream& stream, const LocalBatch& batch,
                               const Tensor<float>& gradients,
                               const std::vector<RowGradients>& results) const {
  for (const KernelShare& share : shares_) {
    std::vector<RowGradients> selected;
    selected.reserve(share.shards.size());
    for (const std::int32_t shard : share.shards) selected.push_back(results[shard]);
    share.kernel->row_gradients(stream, select(share, batch), gradients, selected);
  }
}

Tensor<float> TableBatch::weight_gradients(Stream& stream, const LocalBatch& batch,
                                           const Tensor<float>& gradients) const {
  Tensor<float> result(stream, batch.rows.size(), "gradients of id weights");
  for (const KernelShare& share : shares_) {
    LookupBatch selected = select(share, batch);
    std::erase_if(selected.runs, [&](const BagRun& run) {
      return !table_of(share.shards[run.store]).feature_processor;
    });
    if (!selected.runs.empty()) share.kernel->weight_gradients(stream, selected, gradients, result);
  }
  return result;
}

void TableBatch::note_trained_rows(Stream& stream, const LocalBatch& batch) const {
  if (shards_.empty()) return;
  Work work{.label = "note trained rows", .reads = {batch.rows.region()}};
  for (const auto& shard : shards_) work.writes.push_back(shard->working_store()->region());
  enqueue_on_host(stream, std::move(work),
                  [shards = shards_, runs = batch.runs, tracking = tracking_,
                   all = batch.rows.span()](HostAccess& host) {
                    const std::span<const std::int64_t> rows = host.read(all);
                    for (const LocalRun& run : runs) {
                      TableShard& shard = *shards[run.bags.store];
                      if (tracking.for_reports)
                        shard.unreported_rows().add(part_of(rows, run.bags.ids));
                      if (tracking.for_replica_sync)
                        shard.unsynced_rows().add(part_of(rows, run.bags.ids));
                    }
                  });
}

}  // namespace shardsim
