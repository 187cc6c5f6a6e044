#include "shardsim/embedding/prefetch_step.h"

#include "shardsim/device/host_work.h"

namespace shardsim {

PrefetchStep::PrefetchStep(Stream& stream, const TableShards& shards, const LocalBatch& batch,
                           std::int64_t step)
    : step_(step),
      swaps_(std::make_shared<std::vector<ShardSwap>>(shards.size())),
      loaded_rows_(stream, "prefetched rows") {
  for (std::size_t i = 0; i < shards.size(); ++i) (*swaps_)[i].shard = shards[i];
  for (const LocalRun& run : batch.runs) (*swaps_)[run.bags.store].ids.push_back(run.bags.ids);
  std::erase_if(*swaps_, [](const ShardSwap& swap) { return swap.shard->cache() == nullptr; });

  Work work{.label = "prefetch rows",
            .reads = {batch.ids.region()},
            .writes = {loaded_rows_.region()},
            .step = step};
  for (const ShardSwap& swap : *swaps_) {
    work.reads.push_back(swap.shard->store().region());
    work.writes.push_back(swap.shard->cache()->directory().region());
    swap.shard->record_stream(stream);
    for (const Region& region : swap.shard->regions()) stores_.push_back(region);
  }
  enqueue_on_host(stream, std::move(work),
                  [swaps = swaps_, all = batch.ids.span()](HostAccess& host) {
                    const std::span<const std::int64_t> ids = host.read(all);
                    for (ShardSwap& swap : *swaps) {
                      RowSet rows;
                      for (const Range range : swap.ids) rows.add(part_of(ids, range));
                      swap.swap = swap.shard->cache()->prefetch(rows.take(), swap.shard->store());
                    }
                  });
}

void PrefetchStep::install(Stream& stream) const {
  loaded_rows_.record_stream(stream);
  enqueue_on_host(stream,
                  {.label = "install prefetched rows",
                   .reads = {loaded_rows_.region()},
                   .writes = stores_,
                   .step = step_},
                  [swaps = swaps_](HostAccess&) {
                    for (const ShardSwap& swap : *swaps) swap.shard->install(swap.swap);
                  });
}

}  // namespace shardsim
