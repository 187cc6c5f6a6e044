#include "shardsim/embedding/prefetch_step.h"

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
  work.run = [swaps = swaps_, ids = batch.ids.span()] {
    for (ShardSwap& swap : *swaps) {
      RowSet rows;
      for (const Range range : swap.ids) rows.add(part_of(ids, range));
      swap.swap = swap.shard->cache()->prefetch(rows.take(), swap.shard->store());
    }
  };
  stream.enqueue(std::move(work));
}

void PrefetchStep::install(Stream& stream) const {
  loaded_rows_.record_stream(stream);
  stream.enqueue({.label = "install prefetched rows",
                  .reads = {loaded_rows_.region()},
                  .writes = stores_,
                  .run =
                      [swaps = swaps_] {
                        for (const ShardSwap& swap : *swaps) swap.shard->install(swap.swap);
                      },
                  .step = step_});
}

}  // namespace shardsim
