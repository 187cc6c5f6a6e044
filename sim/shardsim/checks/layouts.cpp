#include "shardsim/checks/layouts.h"

#include <algorithm>
#include <utility>

#include "shardsim/core/names.h"

namespace shardsim::sim::checks {
namespace {

oracle::TableGeometry geometry_of(const RankLayout& published, std::int32_t table) {
  const TensorLayout& weight = *published.find(table, kWeightTensor);
  const TensorLayout* slots = published.find(table, kSlotTensor);
  const TensorLayout* buckets = published.find(table, kBucketTensor);
  const bool copies = weight.sharding_type == ShardingType::DataParallel;
  const std::int64_t row_shard_count = row_shards_in(weight);
  oracle::TableGeometry geometry{.sharding_type = weight.sharding_type};
  for (std::int64_t shard = 0; shard < row_shard_count; ++shard) {
    geometry.row_shards.push_back(extent_of(weight.shards[shard], 0));
    if (slots != nullptr) geometry.slot_counts.push_back(slots->shards[shard].sizes[0]);
    if (buckets != nullptr) geometry.buckets.push_back(extent_of(buckets->shards[shard], 0));
  }
  const std::int64_t shard_count = copies ? 1 : count_of(weight.shards);
  for (std::int64_t shard = 0; shard < shard_count; shard += row_shard_count) {
    geometry.column_blocks.push_back(extent_of(weight.shards[shard], 1));
  }
  return geometry;
}

void add_holdings(const TensorLayout& weight, std::int32_t replica, ModelUnderTest& tested) {
  const oracle::TableModel& model = tested.models[weight.table];
  for (std::int32_t shard = 0; shard < count_of(weight.shards); ++shard) {
    const Rank rank = weight.shards[shard].rank;
    oracle::ShardKey key;
    if (!model.is_data_parallel()) {
      key = {replica, shard / model.row_shard_count(), shard % model.row_shard_count()};
    }
    tested.holdings[rank].push_back({rank, weight.table, shard, key});
  }
}

/// The slots of one column block, as the rank sees them.
std::int64_t published_slots(const TensorLayout& slots, const TensorLayout* weight) {
  if (weight == nullptr) return slots.global_size[0];
  const std::int64_t block_count = count_of(weight->shards) / row_shards_in(*weight);
  return slots.global_size[0] / std::max<std::int64_t>(block_count, 1);
}

}  // namespace

const TensorLayout* RankLayout::find(std::int32_t table, std::string_view name) const {
  for (auto tensor = std::ranges::lower_bound(tensors, table, {}, &PublishedTensor::table);
       tensor != tensors.end() && tensor->table == table; ++tensor) {
    if (tensor->layout->name == name) return tensor->layout;
  }
  return nullptr;
}

bool Layouts::add(Rank rank, LayoutPublished published) {
  if (ranks_[rank]) return false;
  ranks_[rank] = std::make_unique<RankLayout>();
  ranks_[rank]->sharding_group = &*groups_.insert(std::move(published.sharding_group)).first;
  std::vector<PublishedTensor>& tensors = ranks_[rank]->tensors;
  tensors.reserve(published.tensors.size());
  for (TensorLayout& tensor : published.tensors) {
    std::vector<HeldTile> held = std::exchange(tensor.held, {});
    const std::int32_t table = tensor.table;
    tensors.push_back({table, intern(std::move(tensor)), std::move(held)});
  }
  if (!std::ranges::is_sorted(tensors, {}, &PublishedTensor::table))
    std::ranges::stable_sort(tensors, {}, &PublishedTensor::table);
  ++published_count_;
  return true;
}

const TensorLayout* Layouts::intern(TensorLayout layout) {
  auto& known = distinct_[layout.table];
  for (const auto& other : known) {
    if (other->name == layout.name && other->sharding_type == layout.sharding_type &&
        other->global_size == layout.global_size && other->shards == layout.shards) {
      return other.get();
    }
  }
  return known.emplace_back(std::make_unique<TensorLayout>(std::move(layout))).get();
}

std::vector<ExpectedTensor> tensors_of(const TableConfig& table) {
  std::vector<ExpectedTensor> tensors{{kWeightTensor, TensorKind::PerElement}};
  const auto add_state = [&](std::string_view name, oracle::StateKind state) {
    if (state == oracle::StateKind::None) return;
    const bool per_row = state == oracle::StateKind::PerRow;
    tensors.push_back({name, per_row ? TensorKind::PerRow : TensorKind::PerElement});
  };
  add_state("momentum1", oracle::momentum1_kind(table.optimizer.type));
  add_state("exp_avg_sq", oracle::exp_avg_sq_kind(table.optimizer.type));
  if (table.managed_collision) {
    tensors.push_back({kSlotTensor, TensorKind::Slots});
    if (table.managed_collision->kind == CollisionKind::Mpzch) {
      tensors.push_back({kBucketTensor, TensorKind::Buckets});
    }
  }
  return tensors;
}

std::int64_t row_shards_in(const TensorLayout& weight) {
  if (weight.sharding_type == ShardingType::DataParallel) return 1;
  std::int64_t count = 1;
  while (count < count_of(weight.shards) &&
         weight.shards[count].offsets[1] == weight.shards[0].offsets[1]) {
    ++count;
  }
  return count;
}

std::array<std::int64_t, 2> configured_size(const TableConfig& table, TensorKind kind,
                                            const TensorLayout& weight) {
  if (kind == TensorKind::PerElement) return {table.num_embeddings, table.embedding_dim};
  const std::int64_t row_shard_count = row_shards_in(weight);
  std::int64_t height = table.num_embeddings;
  if (kind == TensorKind::Slots && table.managed_collision->kind == CollisionKind::Mch) {
    height -= table.managed_collision->mch_size;
  }
  if (kind == TensorKind::Buckets) {
    const std::int64_t configured = table.managed_collision->total_num_buckets;
    height = configured > 0 ? configured : std::min(row_shard_count, table.num_embeddings);
  }
  if (weight.sharding_type == ShardingType::DataParallel) return {height, 1};
  const std::int64_t block_count = count_of(weight.shards) / row_shard_count;
  return {height * std::clamp<std::int64_t>(block_count, 1, table.embedding_dim), 1};
}

void adopt_layouts(const Layouts& layouts, ModelUnderTest& tested) {
  tested.holdings.resize(tested.world_size());
  tested.models.reserve(tested.table_count());
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    const oracle::TableModel& model = tested.models.emplace_back(
        tested.config, tested.config.tables[table], geometry_of(*layouts.of(0), table),
        tested.replication, tested.differences[table]);
    for (std::int32_t replica = 0; replica < model.replica_count(); ++replica) {
      const Rank member = tested.replication.group_of(replica).front();
      add_holdings(*layouts.of(member)->find(table, kWeightTensor), replica, tested);
    }
  }
}

std::vector<TableSummary> summarize_tables(const Layouts& layouts, const ModelUnderTest& tested) {
  std::vector<TableSummary> summaries;
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    const TableConfig& config = tested.config.tables[table];
    TableSummary summary{.name = config.name};
    bool described = false;
    for (Rank rank = 0; rank < tested.world_size(); ++rank) {
      const RankLayout* published = layouts.of(rank);
      if (published == nullptr || (described && !config.managed_collision)) continue;
      const TensorLayout* weight = published->find(table, kWeightTensor);
      const TensorLayout* slots = published->find(table, kSlotTensor);
      if (slots != nullptr) summary.published_zch_sizes.push_back(published_slots(*slots, weight));
      if (described || weight == nullptr) continue;
      described = true;
      if (has_name(weight->sharding_type)) summary.sharding_type = weight->sharding_type;
      summary.global_size = weight->global_size;
      summary.shards = weight->shards;
      if (slots == nullptr) continue;
      for (const Tile& tile : slots->shards) summary.zch_sizes.push_back(tile.sizes[0]);
      summary.zch_sizes.resize(summary.shards.size());
    }
    summaries.push_back(std::move(summary));
  }
  return summaries;
}

}  // namespace shardsim::sim::checks
