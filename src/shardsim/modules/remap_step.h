#pragma once

#include <memory>
#include <vector>

#include "shardsim/modules/local_batch.h"
#include "shardsim/modules/table_shard.h"

namespace shardsim {

/// Sets `batch.rows`: managed collision maps the ids, and evicted rows are reset for their new
/// owners. Those rows are also taken out of `earlier` batches, whose gradients were meant for the
/// old owners. What was reset is appended to `evictions`, if given, when the work runs.
void enqueue_remap(Stream& stream, const TableShards& shards, const StepInfo& step,
                   LocalBatch& batch, const std::vector<const LocalBatch*>& earlier,
                   const std::shared_ptr<std::vector<Eviction>>& evictions);

}  // namespace shardsim
