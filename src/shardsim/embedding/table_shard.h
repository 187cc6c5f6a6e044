#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/collision/miss_rule.h"
#include "shardsim/collision/remapper.h"
#include "shardsim/core/observer.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/embedding/row_cache.h"
#include "shardsim/kernels/row_store.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

/// A set of rows that is cheap to add to.
class RowSet {
 public:
  void add(std::span<const std::int64_t> rows);
  /// Ascending, without kNoRow. The set is left empty.
  [[nodiscard]] std::vector<std::int64_t> take();

 private:
  void compact();

  std::vector<std::int64_t> rows_;
  std::size_t distinct_count_ = 0;
};

/// All that one rank keeps for one shard of a table. Whatever reads or changes rows or residents
/// must be called from work that declares `regions()`.
class TableShard {
 public:
  TableShard(Stream& stream, const EmbeddingsConfig& config, const ShardingPlan& plan,
             std::int32_t table, std::int32_t shard, const Parts& parts);

  [[nodiscard]] std::int32_t table() const { return table_; }
  /// The position in the table's list of shards.
  [[nodiscard]] std::int32_t shard() const { return shard_; }
  [[nodiscard]] const RowStore& store() const { return *store_; }
  /// The store that kernels are given.
  [[nodiscard]] const std::shared_ptr<RowStore>& working_store() const {
    return cache_ ? cache_->store() : store_;
  }
  /// The table's, for the updates that are enqueued from now on. It belongs to the host.
  [[nodiscard]] const OptimizerConfig& optimizer() const { return optimizer_; }
  void set_learning_rate(float rate) { optimizer_.learning_rate = rate; }
  /// Null without managed collision.
  [[nodiscard]] Remapper* remapper() const { return remapper_.get(); }
  [[nodiscard]] const collision::ShardRule& collision_rule() const { return collision_rule_; }
  [[nodiscard]] std::vector<Region> regions() const;
  /// Needed before work on any stream but the constructor's declares them.
  void record_stream(Stream& stream) const;

  /// From now on kernels see only the cache, so each batch's rows must be installed in it first.
  void add_cache(Stream& stream, const EmbeddingsConfig& config, const ShardingPlan& plan);
  [[nodiscard]] RowCache* cache() const { return cache_.get(); }
  void install(const RowCache::Swap& swap) { cache_->install(swap, *store_); }

  /// The local rows that take memory. Any other still has its initial weights.
  [[nodiscard]] std::vector<std::int64_t> held_rows() const;
  [[nodiscard]] RowValues read(std::span<const std::int64_t> rows) const;
  void write(const RowValues& values);

  /// Rows that the next report must show.
  [[nodiscard]] RowSet& unreported_rows() { return unreported_rows_; }
  /// Rows that 2D replicas have yet to average.
  [[nodiscard]] RowSet& unsynced_rows() { return unsynced_rows_; }
  [[nodiscard]] ShardState report(bool must_be_complete, std::int64_t optimizer_steps);

 private:
  std::int32_t table_;
  std::int32_t shard_;
  OptimizerConfig optimizer_;
  std::shared_ptr<RowStore> store_;
  std::unique_ptr<RowCache> cache_;
  std::unique_ptr<Remapper> remapper_;
  collision::ShardRule collision_rule_;
  RowSet unreported_rows_;
  RowSet unsynced_rows_;
  std::int64_t rows_reported_since_complete_ = 0;
};

using TableShards = std::vector<std::shared_ptr<TableShard>>;

[[nodiscard]] std::vector<Region> regions_of(const TableShards& shards);

}  // namespace shardsim
