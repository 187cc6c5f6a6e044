#include "shardsim/oracle/table_model.h"

#include <algorithm>
#include <utility>

#include "shardsim/core/lookup.h"
#include "shardsim/oracle/interval.h"

namespace shardsim::sim::oracle {
namespace {

bool is_read_only(const ManagedCollisionConfig& config, const std::string& feature) {
  return feature.ends_with("_readonly") ||
         std::ranges::count(config.read_only_features, feature) > 0;
}

std::unique_ptr<CollisionModel> collision_model_of(const TableConfig& table, std::uint64_t seed,
                                                   const TableGeometry& geometry,
                                                   std::int32_t row_shard) {
  const ManagedCollisionConfig& config = *table.managed_collision;
  const Range rows = geometry.row_shards[row_shard];
  if (config.kind == CollisionKind::Mch) {
    return make_mch_model(config, seed, geometry.slot_counts[row_shard], rows.size());
  }
  if (config.kind == CollisionKind::Hash)
    return make_plain_hash_model(rows.begin, table.num_embeddings);
  return make_mpzch_model(config, seed, rows.begin, table.num_embeddings,
                          geometry.buckets.back().end);
}

}  // namespace

void TableStep::drop_rows_reset_by(const TableStep& later) {
  for (std::vector<RoutedFeature>& ranks : features) {
    for (RoutedFeature& routed : ranks) {
      for (SentId& sent : routed.sent) {
        if (std::ranges::binary_search(later.reset_rows[sent.row_shard], sent.row)) {
          sent.row = kNoRow;
        }
      }
    }
  }
}

TableModel::TableModel(const EmbeddingsConfig& config, const TableConfig& table,
                       TableGeometry geometry, Replication replication, Differences differences)
    : table_(table),
      geometry_(std::move(geometry)),
      replication_(replication),
      differences_(differences),
      owners_(table, geometry_),
      features_(features_of(table)),
      unsynced_rows_(geometry_.row_shards.size()) {
  if (!is_data_parallel()) qcomms_ = config.qcomms;
  const InitialWeights initial(config, table);
  for (std::int32_t replica = 0; replica < replica_count(); ++replica) {
    for (const Range columns : geometry_.column_blocks) {
      const RowShape shape = row_shape(table.optimizer.type, columns.size());
      for (const Range rows : geometry_.row_shards) {
        shards_.emplace_back(initial, shape, rows, columns);
      }
    }
  }
  for (std::int32_t shard = 0; table.managed_collision && shard < row_shard_count(); ++shard) {
    collisions_.push_back(collision_model_of(table, config.seed, geometry_, shard));
  }
  const std::int64_t positions = table.feature_processor ? table.feature_processor->max_length : 0;
  position_weights_.assign(features_.size(), std::vector<float>(positions, 1.0F));
}

std::int32_t TableModel::block_count() const {
  return static_cast<std::int32_t>(geometry_.column_blocks.size());
}

std::int32_t TableModel::row_shard_count() const {
  return static_cast<std::int32_t>(geometry_.row_shards.size());
}

bool TableModel::is_data_parallel() const {
  return geometry_.sharding_type == ShardingType::DataParallel;
}

bool TableModel::updates_all_rows() const {
  return is_data_parallel() && differs_in(Difference::DataParallelUpdatesAllRows);
}

std::int32_t TableModel::replica_count() const {
  return is_data_parallel() ? 1 : replication_.replica_count();
}

std::int32_t TableModel::replica_of(Rank rank) const {
  return is_data_parallel() ? 0 : replication_.replica_of(rank);
}

std::size_t TableModel::place_of(ShardKey key) const {
  const std::size_t block = key.replica * geometry_.column_blocks.size() + key.block;
  return block * geometry_.row_shards.size() + key.row_shard;
}

ShardModel& TableModel::shard(ShardKey key) { return shards_[place_of(key)]; }

const ShardModel& TableModel::shard(ShardKey key) const { return shards_[place_of(key)]; }

const CollisionModel* TableModel::collision(std::int32_t row_shard) const {
  return collisions_.empty() ? nullptr : collisions_[row_shard].get();
}

bool TableModel::crosses_two_collectives() const {
  switch (geometry_.sharding_type) {
    case ShardingType::TableRowWise:
    case ShardingType::GridShard:
      return table_.pooling != Pooling::None;
    case ShardingType::DataParallel:
    case ShardingType::TableWise:
    case ShardingType::RowWise:
    case ShardingType::ColumnWise:
    case ShardingType::TableColumnWise:
      break;
  }
  return false;
}

TableStep TableModel::look_up(const StepInputs& step) {
  if (!step.info.training && differs_in(Difference::StepCountsEvaluations)) ++counted_evaluations_;
  TableStep result;
  result.features.resize(features_.size());
  result.reset_rows.resize(geometry_.row_shards.size());
  for (std::size_t feature = 0; feature < features_.size(); ++feature) {
    result.features[feature].reserve(step.ranks.size());
    for (const RankInputs& batch : step.ranks) {
      RoutedFeature& routed = result.features[feature].emplace_back(
          route_feature(batch.features, features_[feature], table_, geometry_, owners_));
      if (!table_.feature_processor) continue;
      for (SentId& sent : routed.sent) sent.weight = position_weights_[feature][sent.position];
    }
  }
  for (std::int32_t row_shard = 0; row_shard < count_of(collisions_); ++row_shard) {
    remap(step.info, row_shard, result);
  }
  return result;
}

void TableModel::remap(const StepInfo& info, std::int32_t row_shard, TableStep& step) {
  CollisionModel& collision = *collisions_[row_shard];
  std::vector<SentId*> arrived;
  std::vector<WrittenId> written;
  for (std::int32_t feature = 0; feature < count_of(features_); ++feature) {
    const bool writes = !is_read_only(*table_.managed_collision, features_[feature]);
    for (RoutedFeature& routed : step.features[feature]) {
      for (const std::int32_t place : routed.sent_to(row_shard)) {
        SentId& sent = routed.sent[place];
        sent.row = collision.own_row(sent.id);
        arrived.push_back(&sent);
        if (writes) written.push_back({sent.id, feature});
      }
    }
  }
  RemapCounts& counts = step.counts.emplace_back(RemapCounts{.ids = count_of(arrived)});
  const std::int64_t old_resident_count = count_of(collision.residents());
  if (info.training) reset(collision.train(written, info.clock), row_shard, step);
  counts.inserts = count_of(collision.residents()) - old_resident_count;
  counts.empty_slots = shard({.row_shard = row_shard}).rows().size() - collision.spare_row_count() -
                       count_of(collision.residents());
  for (SentId* sent : arrived) {
    const std::int64_t row = collision.own_row(sent->id);
    if (row == kNoRow) ++counts.misses;
    if (row != kNoRow && row == sent->row) ++counts.hits;
    sent->row = row == kNoRow ? collision.fallback_row(sent->id) : row;
  }
}

void TableModel::reset(const Admissions& admissions, std::int32_t row_shard, TableStep& step) {
  step.admitting = admissions.open;
  step.reset_rows[row_shard] = admissions.reset_rows;
  step.counts[row_shard].evictions = count_of(admissions.evicted_rows);
  const auto& touched = shard({.row_shard = row_shard}).touched();
  for (const std::int64_t row : admissions.evicted_rows) {
    if (touched.contains(row) && touched.at(row).trained) ++step.trained_evictions;
  }
  for (std::int32_t block = 0; block < block_count(); ++block) {
    for (const std::int64_t row : admissions.reset_rows)
      reset_row(shard({0, block, row_shard}), row);
  }
}

void TableModel::reset_row(ShardModel& shard, std::int64_t row) const {
  const bool fills = differs_in(Difference::EvictionFillsHalf);
  const bool keeps_weights = differs_in(Difference::EvictionKeepsWeights);
  const bool keeps_state = differs_in(Difference::EvictionKeepsOptimizerState);
  if (!fills && !keeps_weights && !keeps_state) return shard.reset(row);
  const std::vector<float> before = shard.touch(row).values;
  shard.reset(row);
  std::vector<float>& values = shard.touch(row).values;
  for (std::int64_t i = 0; i < count_of(values); ++i) {
    const bool is_weight = i < shard.shape().weights;
    if (is_weight && fills) values[i] = 0.5F;
    if (is_weight ? keeps_weights : keeps_state) values[i] = before[i];
  }
}

void TableModel::add_row(const SentId& sent, std::int32_t replica, std::vector<Sum>& sums,
                         Interval scale) {
  if (sent.row == kNoRow) return;
  const bool is_scaled = !scale.is_exact() || scale.low != 1;
  for (std::int32_t block = 0; block < block_count(); ++block) {
    const Range columns = geometry_.column_blocks[block];
    const ModelRow& row = shard({replica, block, sent.row_shard}).touch(sent.row);
    for (std::int64_t column = 0; column < columns.size(); ++column) {
      sums[columns.begin + column].add_product(
          sent.weight, is_scaled ? scale * row.values[column] : row.values[column]);
    }
  }
}

void TableModel::add_partial_sums(std::vector<SentId> ids, std::int32_t replica,
                                  std::vector<Sum>& sums) {
  std::ranges::stable_sort(ids, {}, &SentId::row_shard);
  std::vector<Sum> partial(sums.size());
  for (std::size_t place = 0; place < ids.size(); ++place) {
    add_row(ids[place], replica, partial);
    if (place + 1 < ids.size() && ids[place + 1].row_shard == ids[place].row_shard) continue;
    for (std::size_t column = 0; column < sums.size(); ++column) {
      sums[column].add(transported(std::exchange(partial[column], {}).total(),
                                   qcomms_.forward_precision, qcomms_.forward_loss_scale));
    }
  }
}

std::vector<Interval> TableModel::predict_vectors(const RoutedFeature& routed, Rank rank) {
  const std::int32_t replica = replica_of(rank);
  const Precision second_trip =
      crosses_two_collectives() ? qcomms_.forward_precision : Precision::Fp32;
  const std::int64_t width = table_.embedding_dim;
  const bool is_quantized = qcomms_.forward_precision != Precision::Fp32;
  const bool is_plain = !is_quantized && !table_.weighted && !table_.feature_processor;
  const bool divides = table_.pooling == Pooling::Mean || differs_in(Difference::DivisorEpsilon);
  std::vector<Interval> vectors(routed.vector_count() * width);
  std::vector<Sum> sums;
  std::vector<const float*> rows;
  rows.reserve(routed.sent.size());
  for (std::int64_t vector = 0; vector < routed.vector_count(); ++vector) {
    const Range ids = routed.ids_of(vector);
    const auto sent = std::span(routed.sent).subspan(ids.begin, ids.size());
    const auto values = std::span(vectors).subspan(vector * width, width);
    if (is_plain) {
      for (std::int32_t block = 0; block < block_count(); ++block) {
        rows.clear();
        for (const SentId& id : sent) {
          if (id.row == kNoRow) continue;
          rows.push_back(shard({replica, block, id.row_shard}).touch(id.row).values.data());
        }
        const Range columns = geometry_.column_blocks[block];
        sum_columns(rows, 0, values.subspan(columns.begin, columns.size()));
      }
    } else {
      sums.assign(width, Sum());
      if (is_quantized) {
        add_partial_sums({sent.begin(), sent.end()}, replica, sums);
      } else {
        for (const SentId& id : sent) add_row(id, replica, sums);
      }
      std::ranges::transform(sums, values.begin(), &Sum::total);
    }
    for (Interval& value : values) {
      if (second_trip != Precision::Fp32) {
        value = transported(value, second_trip, qcomms_.forward_loss_scale);
      }
      if (divides) value = pooled(value, sent);
    }
    if (table_.pooling != Pooling::Mean || !differs_in(Difference::MeanByReciprocal)) continue;
    // Terms that are scaled one by one round differently where they cancel.
    sums.assign(table_.embedding_dim, Sum());
    const Interval scale = pooled(1.0F, sent);
    for (const SentId& id : sent) add_row(id, replica, sums, scale);
    for (std::size_t i = 0; i < sums.size(); ++i) values[i] = hull(values[i], sums[i].total());
  }
  return vectors;
}

Interval TableModel::pooled(Interval sum, std::span<const SentId> ids) const {
  if (table_.pooling == Pooling::None || ids.empty()) return sum;
  const bool averages = table_.pooling == Pooling::Mean;
  const bool sums_weights = averages && table_.weighted && differs_in(Difference::MeanByWeightSum);
  const bool adds_epsilon = differs_in(Difference::DivisorEpsilon);
  const bool multiplies = averages && differs_in(Difference::MeanByReciprocal);
  const std::int64_t count = averages ? count_of(ids) : 1;
  if (!sums_weights && !adds_epsilon && !multiplies) return divided_once(sum, count);
  Interval divisor = static_cast<float>(count);
  if (sums_weights) {
    Sum weights;
    for (const SentId& id : ids) weights.add(id.weight);
    divisor = weights.total();
  }
  if (adds_epsilon) {
    divisor = {nearest_float(divisor.low + 1e-6F), nearest_float(divisor.high + 1e-6F)};
  }
  return multiplies ? sum * (1.0F / divisor) : sum / divisor;
}

Interval TableModel::sent_backward(Interval gradient) const {
  if (qcomms_.backward_precision == Precision::Fp32) return gradient;
  for (int trip = crosses_two_collectives() ? 2 : 1; trip > 0; --trip) {
    gradient = transported(gradient, qcomms_.backward_precision, qcomms_.backward_loss_scale);
  }
  return gradient;
}

void TableModel::note_trained(ShardKey key, std::int64_t row) {
  shard(key).touch(row).trained = true;
  if (replica_count() > 1) unsynced_rows_[key.row_shard].insert(row);
}

std::vector<std::int64_t> TableModel::unsynced_rows(std::int32_t row_shard) const {
  return {unsynced_rows_[row_shard].begin(), unsynced_rows_[row_shard].end()};
}

ShardPrediction TableModel::predict_average(std::int32_t block, std::int32_t row_shard) {
  const std::vector<std::int64_t> rows = unsynced_rows(row_shard);
  const auto predict = [this, block, row_shard, rows](std::size_t index,
                                                      std::vector<Interval>& values) {
    const RowShape shape = shard({0, block, row_shard}).shape();
    std::vector<Sum> sums(shape.size());
    for (std::int32_t replica = 0; replica < replica_count(); ++replica) {
      const ModelRow& row = shard({replica, block, row_shard}).touch(rows[index]);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i].add(row.values[i]);
    }
    values.clear();
    for (const Sum& sum : sums) values.push_back(divided_once(sum.total(), replica_count()));
    for (std::int64_t i = 0; table_.data_type == Precision::Fp16 && i < shape.weights; ++i) {
      values[i] = stored_as_fp16(values[i], false);
    }
  };
  return {rows, predict};
}

void TableModel::finish_average() {
  for (std::int32_t row_shard = 0; row_shard < row_shard_count(); ++row_shard) {
    for (const std::int64_t row : std::exchange(unsynced_rows_[row_shard], {})) {
      for (std::int32_t block = 0; block < block_count(); ++block) {
        const ModelRow& first = shard({0, block, row_shard}).touch(row);
        for (std::int32_t replica = 1; replica < replica_count(); ++replica) {
          shard({replica, block, row_shard}).touch(row) = first;
        }
      }
    }
  }
}

}  // namespace shardsim::sim::oracle
