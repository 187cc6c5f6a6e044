#include "tools/train/training_monitor.h"

#include <utility>

#include "shardsim/embedding/sharded/sharded_embeddings.h"

namespace shardsim::sim {

void TrainingMonitor::start(const ShardedEmbeddings& embeddings) {
  lookups_ = embeddings.lookups();
  for (std::size_t table = 0; table < embeddings.config().tables.size(); ++table) {
    const bool has_raw_ids = embeddings.config().tables[table].managed_collision.has_value();
    const TablePlan& plan = embeddings.plan().tables[table];
    TableIds& ids = tables_.emplace_back();
    ids.row_shard_count = plan.row_shard_count;
    for (const Shard& shard : plan.shards) {
      ids.shard_offsets.push_back(has_raw_ids ? 0 : shard.rows.begin);
    }
  }
}

std::int64_t TrainingMonitor::stop() {
  std::int64_t count = 0;
  for (const TableIds& table : tables_) count += table.seen.size();
  tables_.clear();
  counts_by_step_.clear();
  return count;
}

std::vector<RemapCounts> TrainingMonitor::take_remap_counts(std::int64_t step) {
  const std::scoped_lock lock(counts_mutex_);
  auto entry = counts_by_step_.extract(step);
  SHARDSIM_ASSERT(!entry.empty());
  return std::move(entry.mapped());
}

void TrainingMonitor::observe(Observation observation) {
  if (tables_.empty()) return;
  const LookupDone& done = std::get<LookupDone>(observation);
  for (const Arrivals& arrivals : done.exchanges) {
    for (const ArrivedRun& run : arrivals.runs) {
      TableIds& table = tables_[lookups_[run.lookup].table];
      for (const std::int64_t id : part_of(std::span(arrivals.ids), run.ids)) {
        table.seen.insert(table.shard_offsets[run.shard] + id, 0);
      }
    }
  }
  std::vector<RemapCounts> counts(tables_.size());
  for (const Eviction& shard : done.evictions) {
    if (shard.shard < tables_[shard.table].row_shard_count) counts[shard.table] += shard.counts;
  }
  const std::scoped_lock lock(counts_mutex_);
  counts_by_step_[done.step] = std::move(counts);
}

}  // namespace shardsim::sim
