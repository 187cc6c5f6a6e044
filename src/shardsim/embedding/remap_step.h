#pragma once

#include <memory>
#include <vector>

#include "shardsim/embedding/local_batch.h"
#include "shardsim/embedding/table_shard.h"

namespace shardsim {

/// One shard's part in a remap.
struct ShardRemap {
  std::shared_ptr<TableShard> shard;
  std::vector<RemapRun> runs;  ///< By feature.
  std::vector<std::span<std::int64_t>> earlier_rows;
};

/// The kernels of managed collision for the shards of one TableBatch.
class RemapStep {
 public:
  virtual ~RemapStep() = default;

  /// Enqueues `work`, which has all but its `run`. The shards are the same at every call.
  virtual void enqueue(Stream& stream, Work work, std::vector<ShardRemap> remaps,
                       const StepInfo& step, std::shared_ptr<std::vector<Eviction>> evictions) = 0;
};

/// Sets `batch.rows`: managed collision maps the ids, and evicted rows are reset for their new
/// owners. Those rows are also taken out of `earlier` batches, whose gradients were meant for the
/// old owners. What was reset is appended to `evictions`, if given, when the work runs.
void enqueue_remap(Stream& stream, RemapStep& kernels, const TableShards& shards,
                   const StepInfo& step, LocalBatch& batch,
                   const std::vector<const LocalBatch*>& earlier,
                   const std::shared_ptr<std::vector<Eviction>>& evictions);

}  // namespace shardsim
