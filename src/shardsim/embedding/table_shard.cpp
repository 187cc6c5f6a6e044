#include "shardsim/embedding/table_shard.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "shardsim/core/tuning.h"

namespace shardsim {

void RowSet::add(std::span<const std::int64_t> rows) {
  rows_.insert(rows_.end(), rows.begin(), rows.end());
  // Repeats would otherwise pile up between two syncs that are far apart.
  if (rows_.size() > 2 * distinct_count_ + static_cast<std::size_t>(tuning().repeated_rows))
    compact();
}

std::vector<std::int64_t> RowSet::take() {
  compact();
  distinct_count_ = 0;
  return std::exchange(rows_, {});
}

void RowSet::compact() {
  std::erase(rows_, kNoRow);
  std::uint64_t all_bits = 0;
  for (const std::int64_t row : rows_) all_bits |= static_cast<std::uint64_t>(row);
  if (const std::size_t word_count = all_bits / 64 + 1; word_count <= rows_.size()) {
    // The rows lie close, so marking each is quicker than sorting.
    std::vector<std::uint64_t> words(word_count);
    for (const std::int64_t row : rows_) words[row / 64] |= std::uint64_t{1} << (row % 64);
    rows_.clear();
    for (std::int64_t word = 0; word < count_of(words); ++word) {
      for (std::uint64_t bits = words[word]; bits != 0; bits &= bits - 1) {
        rows_.push_back(64 * word + std::countr_zero(bits));
      }
    }
  } else {
    std::ranges::sort(rows_);
    rows_.erase(std::unique(rows_.begin(), rows_.end()), rows_.end());
  }
  distinct_count_ = rows_.size();
}

TableShard::TableShard(Stream& stream, const EmbeddingsConfig& config, const ShardingPlan& plan,
                       std::int32_t table, std::int32_t shard, const Parts& parts)
    : table_(table), shard_(shard), optimizer_(config.tables[table].optimizer) {
  const TableConfig& table_config = config.tables[table];
  const Shard& geometry = plan.tables[table].shards[shard];
  store_ =
      std::make_shared<RowStore>(stream, config, table_config, geometry.rows, geometry.columns);
  if (table_config.managed_collision) {
    remapper_ = parts.make_remapper(config.seed, table_config, plan.tables[table], geometry);
    collision_rule_ =
        collision::shard_rule_of(*table_config.managed_collision, plan.tables[table], geometry);
  }
}

std::vector<Region> TableShard::regions() const {
  if (!cache_) return {store_->region()};
  return {store_->region(), cache_->store()->region()};
}

void TableShard::record_stream(Stream& stream) const {
  store_->record_stream(stream);
  if (!cache_) return;
  cache_->store()->record_stream(stream);
  cache_->directory().record_stream(stream);
}

void TableShard::add_cache(Stream& stream, const EmbeddingsConfig& config,
                           const ShardingPlan& plan) {
  if (cache_) return;
  const Shard& geometry = plan.tables[table_].shards[shard_];
  cache_ = std::make_unique<RowCache>(stream, config, config.tables[table_], geometry.rows,
                                      geometry.columns);
}

std::vector<std::int64_t> TableShard::held_rows() const {
  if (!cache_) return store_->held_rows();
  RowSet rows;
  rows.add(store_->held_rows());
  rows.add(cache_->store()->held_rows());
  return rows.take();
}

RowValues TableShard::read(std::span<const std::int64_t> rows) const {
  return cache_ ? cache_->read(rows, *store_) : store_->read(rows);
}

void TableShard::write(const RowValues& values) {
  if (cache_) {
    cache_->write(values, *store_);
  } else {
    store_->write(values);
  }
}

ShardState TableShard::report(bool must_be_complete, std::int64_t optimizer_steps) {
  // A complete report is what shows a stray write. Its cost is held to a multiple of the steps'
  // own, which keeps a long run linear.
  constexpr std::int64_t kAlwaysCompleteRows = 256;
  constexpr std::int64_t kHeldRowsPerReportedRow = 2;
  const std::vector<std::int64_t> changed = unreported_rows_.take();
  rows_reported_since_complete_ += count_of(changed);
  const std::int64_t held_count =
      store_->held_row_count() + (cache_ ? cache_->unbacked_row_count() : 0);
  const bool complete =
      must_be_complete ||
      held_count <=
          std::max(kAlwaysCompleteRows, kHeldRowsPerReportedRow * rows_reported_since_complete_);
  if (complete) rows_reported_since_complete_ = 0;

  ShardState state{.table = table_,
                   .shard = shard_,
                   .complete = complete,
                   .values = complete ? read(held_rows()) : read(changed),
                   .optimizer_steps = optimizer_steps};
  if (remapper_) {
    state.collision_steps = remapper_->step_count();
    if (complete) state.residents = remapper_->residents();
  }
  return state;
}

std::vector<Region> regions_of(const TableShards& shards) {
  std::vector<Region> regions;
  for (const auto& shard : shards) {
    for (const Region& region : shard->regions()) regions.push_back(region);
  }
  return regions;
}

}  // namespace shardsim
