#include "shardsim/embedding/remap_step.h"

#include <algorithm>

#include "shardsim/device/host_work.h"

namespace shardsim {
namespace {

std::vector<ShardRemap> sort_by_shard(const TableShards& shards, const LocalBatch& batch,
                                      const std::vector<const LocalBatch*>& earlier) {
  std::vector<ShardRemap> remaps(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) remaps[i].shard = shards[i];
  for (const LocalRun& run : batch.runs) {
    remaps[run.bags.store].runs.push_back({run.feature_index,
                                           part_of(batch.ids.span(), run.bags.ids),
                                           part_of(batch.rows.span(), run.bags.ids)});
  }
  for (const LocalBatch* other : earlier) {
    for (const LocalRun& run : other->runs) {
      remaps[run.bags.store].earlier_rows.push_back(part_of(other->rows.span(), run.bags.ids));
    }
  }
  std::erase_if(remaps, [](const ShardRemap& remap) { return remap.shard->remapper() == nullptr; });
  for (ShardRemap& remap : remaps) {
    std::ranges::stable_sort(remap.runs, {}, &RemapRun::feature_index);
  }
  return remaps;
}

void run_remap(const ShardRemap& remap, const StepInfo& step, std::vector<Eviction>* evictions) {
  TableShard& shard = *remap.shard;
  std::vector<std::int64_t> evicted = shard.remapper()->remap(step, remap.runs);
  shard.working_store()->reset(evicted);
  if (evictions != nullptr) {
    evictions->push_back(
        {shard.table(), shard.shard(), shard.read(evicted), shard.remapper()->last_counts()});
  }
  if (evicted.empty() || remap.earlier_rows.empty()) return;
  std::ranges::sort(evicted);
  for (const std::span<std::int64_t> rows : remap.earlier_rows) {
    std::ranges::replace_if(
        rows, [&](std::int64_t row) { return std::ranges::binary_search(evicted, row); }, kNoRow);
  }
}

class CpuRemapStep final : public RemapStep {
 public:
  void enqueue(Stream& stream, Work work, std::vector<ShardRemap> remaps, const StepInfo& step,
               std::shared_ptr<std::vector<Eviction>> evictions) override {
    enqueue_on_host(stream, std::move(work),
                    [remaps = std::move(remaps), step, evictions](HostAccess& host) {
                      for (ShardRemap remap : remaps) {
                        for (RemapRun& run : remap.runs) {
                          run.ids = host.read(run.ids);
                          run.rows = host.modify(run.rows);
                        }
                        for (std::span<std::int64_t>& rows : remap.earlier_rows)
                          rows = host.modify(rows);
                        run_remap(remap, step, evictions.get());
                      }
                    });
  }
};

}  // namespace

std::shared_ptr<RemapStep> make_cpu_remap_step() { return std::make_shared<CpuRemapStep>(); }

void enqueue_remap(Stream& stream, RemapStep& kernels, const TableShards& shards,
                   const StepInfo& step, LocalBatch& batch,
                   const std::vector<const LocalBatch*>& earlier,
                   const std::shared_ptr<std::vector<Eviction>>& evictions) {
  if (std::ranges::none_of(shards, [](const auto& shard) { return shard->remapper(); })) {
    batch.rows = batch.ids;
    return;
  }
  batch.rows = batch.ids.to(stream);
  std::vector<ShardRemap> remaps = sort_by_shard(shards, batch, earlier);
  Work work{.label = "remap and evict",
            .reads = {batch.ids.region()},
            .writes = {batch.rows.region()},
            .step = step.step};
  for (const LocalBatch* other : earlier) work.writes.push_back(other->rows.region());
  for (const ShardRemap& remap : remaps) work.writes.push_back(remap.shard->store().region());
  kernels.enqueue(stream, std::move(work), std::move(remaps), step, evictions);
}

}  // namespace shardsim
