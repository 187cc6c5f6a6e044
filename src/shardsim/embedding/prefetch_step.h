#pragma once

#include <memory>
#include <vector>

#include "shardsim/embedding/local_batch.h"
#include "shardsim/embedding/table_shard.h"

namespace shardsim {

/// One batch's rows on their way into the caches of those shards that have one.
class PrefetchStep {
 public:
  /// Enqueues the loading of the rows that the caches lack.
  PrefetchStep(Stream& stream, const TableShards& shards, const LocalBatch& batch,
               std::int64_t step);

  /// Enqueues the swap, which must follow the update of the batch before.
  void install(Stream& stream) const;

 private:
  struct ShardSwap {
    std::shared_ptr<TableShard> shard;
    std::vector<Range> ids;
    RowCache::Swap swap;
  };

  std::int64_t step_;
  std::shared_ptr<std::vector<ShardSwap>> swaps_;
  std::vector<Region> stores_;
  StateToken loaded_rows_;
};

}  // namespace shardsim
