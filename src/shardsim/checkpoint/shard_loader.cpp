#include "shardsim/checkpoint/shard_loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "shardsim/collision/collision.h"
#include "shardsim/embedding/table_shard.h"
#include "shardsim/plan/routing.h"

namespace shardsim::io {
namespace {

template <typename T>
void append_all(std::vector<T>& to, const std::vector<T>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

std::span<const std::int64_t> rows_within(const std::vector<std::int64_t>& rows, Range range) {
  return {std::ranges::lower_bound(rows, range.begin), std::ranges::lower_bound(rows, range.end)};
}

/// Tells which rows without a resident were trained by misses, in one saved row shard. The others
/// are free slots, which hold nothing that was learnt, whatever their values.
class MissRows {
 public:
  MissRows(const TableConfig& table, const SavedTable& saved, std::int64_t row_shard)
      : kind_(table.managed_collision->kind),
        rows_(saved.rows(row_shard)),
        slot_count_(saved.slot_counts[row_shard]),
        table_rows_(table.num_embeddings),
        bucket_count_(setting_of(saved, "total_num_buckets", {1, table_rows_})),
        reserved_percent_(setting_of(saved, "percent_reserved_slots", {0, 100})),
        misses_beside_free_slots_(table.managed_collision->opt_in_prob >= 0) {
    const collision::WriteAccess access(table);
    for (std::int32_t feature = 0; feature < count_of(features_of(table)); ++feature) {
      if (!access.allows({.training = true}, {feature})) misses_beside_free_slots_ = true;
    }
  }

  [[nodiscard]] bool contains(std::int64_t row) const {
    if (kind_ == CollisionKind::Hash) return misses_beside_free_slots_;
    // Without fallback rows, MCH's misses share the last slot.
    if (kind_ == CollisionKind::Mch) {
      return row - rows_.begin >= std::min(slot_count_, rows_.size() - 1);
    }
    std::int64_t bucket = share_of(bucket_count_, row, table_rows_);
    while (bucket_rows(bucket, table_rows_, bucket_count_).end <= row) ++bucket;
    const Range rows = bucket_rows(bucket, table_rows_, bucket_count_);
    const std::int64_t reserved =
        std::min(share_of(rows.size(), reserved_percent_, 100), rows.size() - 1);
    return reserved > 0 ? row >= rows.end - reserved : misses_beside_free_slots_;
  }

 private:
  static std::int64_t setting_of(const SavedTable& saved, const std::string& key,
                                 std::pair<std::int64_t, std::int64_t> bounds) {
    std::int64_t value = 0;
    if (const auto found = saved.addressing.find(key); found != saved.addressing.end()) {
      const std::string& text = found->second;
      std::from_chars(text.data(), text.data() + text.size(), value);
    }
    return std::clamp(value, bounds.first, bounds.second);
  }

  CollisionKind kind_;
  Range rows_;
  std::int64_t slot_count_;
  std::int64_t table_rows_;
  std::int64_t bucket_count_;
  std::int64_t reserved_percent_;
  /// Under MPZCH and plain hashing, an id takes a free slot unless it is refused or read-only.
  bool misses_beside_free_slots_;
};

}  // namespace

std::int32_t replica_count_of(const ShardingPlan& plan, std::int32_t table) {
  const bool copies = plan.tables[table].sharding_type == ShardingType::DataParallel;
  return copies ? 1 : plan.world.size / plan.group.size;
}

ShardLoader::ShardLoader(CheckpointReader& reader, const CheckpointCodec& codec,
                         const EmbeddingsConfig& config, const ShardingPlan& plan,
                         ShardAddress address)
    : codec_(&codec),
      table_(&config.tables[address.table]),
      plan_(&plan.tables[address.table]),
      shard_(&plan_->shards[address.shard]),
      address_(address),
      wanted_(describe_table(config, *table_, *plan_)),
      source_(reader, codec, config, *table_, wanted_),
      replicas_{0, source_.saved().replica_count()},
      refits_(!keeps_its_rows()),
      rows_{shard_->rows} {
  if (const std::int32_t count = replica_count_of(plan, address.table); count == replicas_.size()) {
    const std::int64_t own = count == 1 ? 0 : address.replica;
    replicas_ = {own, own + 1};
  }
  try {
    if (refits_) {
      refit_residents();
    } else {
      take_rows_in_place();
      take_counters_in_place();
    }
    if (table_->managed_collision) require_possible_state(config.seed);
  } catch (const CheckpointError&) {
    throw;
  } catch (const InputError& error) {
    throw CheckpointError(
        fmt::format("cannot use the checkpoint in {:?}: {}", reader.directory(), error.cause()),
        error.remedy());
  }
}

// Only a remapper can tell whether it accepts the state. Without trying one here, resharding could
// write a checkpoint that no load accepts.
void ShardLoader::require_possible_state(std::uint64_t seed) const {
  RemapperState state = counters_.collision;
  for (Resident& resident : state.residents) resident.row -= shard_->rows.begin;
  make_remapper(seed, *table_, *plan_, *shard_)->import_state(state);
}

// MCH's rows depend on the shards themselves. The other kinds' do not depend on who holds them.
bool ShardLoader::keeps_its_rows() const {
  if (!table_->managed_collision) return true;
  const SavedTable& saved = source_.saved();
  return saved.addressing == wanted_.addressing &&
         (table_->managed_collision->kind != CollisionKind::Mch ||
          (saved.row_offsets == wanted_.row_offsets && saved.slot_counts == wanted_.slot_counts));
}

void ShardLoader::take_rows_in_place() {
  const Range row_shards = source_.row_shards_over(shard_->rows);
  const Range blocks = source_.blocks_over(shard_->columns);
  RowSet listed;
  std::vector<Range> whole_parts;
  for (std::int64_t row_shard = row_shards.begin; row_shard < row_shards.end; ++row_shard) {
    bool whole = false;
    for (std::int64_t replica = replicas_.begin; replica < replicas_.end; ++replica) {
      for (std::int64_t block = blocks.begin; block < blocks.end; ++block) {
        const RowList& held = source_.held_rows({replica, block, row_shard});
        if (held.listed) listed.add(rows_within(*held.listed, shard_->rows));
        whole = whole || !held.listed;
      }
    }
    if (whole) whole_parts.push_back(overlap_of(source_.saved().rows(row_shard), shard_->rows));
  }
  if (count_of(whole_parts) == row_shards.size()) return;
  for (const Range part : whole_parts) {
    RowList{part}.for_each_chunk(1, [&](const auto& rows) { listed.add(rows); });
  }
  rows_.listed = listed.take();
}

void ShardLoader::take_counters_in_place() {
  // A shard without rows still counts steps.
  const Range row_shards =
      shard_->rows.size() > 0 ? source_.row_shards_over(shard_->rows) : Range{0, 1};
  RemapperState& collision = counters_.collision;
  RowSet unsynced;
  for (std::int64_t replica = replicas_.begin; replica < replicas_.end; ++replica) {
    for (std::int64_t row_shard = row_shards.begin; row_shard < row_shards.end; ++row_shard) {
      ShardCounters saved = source_.counters(replica, row_shard);
      counters_.optimizer_steps = saved.optimizer_steps;
      collision.step_count = saved.collision.step_count;
      if (shard_->rows.size() == 0) return;
      unsynced.add(rows_within(saved.unsynced_rows, shard_->rows));
      for (const Resident& resident : saved.collision.residents) {
        if (shard_->rows.contains(resident.row)) collision.residents.push_back(resident);
      }
      collision.history = std::move(saved.collision.history);
      collision.history_capacity = saved.collision.history_capacity;
    }
  }
  std::ranges::sort(collision.residents, {}, &Resident::id);
  if (replicas_.size() > 1) {
    conversion_.averaged_rows = count_of(unsynced.take());
  } else {
    counters_.unsynced_rows = unsynced.take();
  }
}

void ShardLoader::refit_residents() {
  const std::int32_t own_row_shard = address_.shard % plan_->row_shard_count;
  RemapperState& collision = counters_.collision;
  std::vector<Resident> arriving;
  for (std::int64_t row_shard = 0; row_shard < source_.saved().row_shard_count(); ++row_shard) {
    ShardCounters saved = source_.counters(0, row_shard);
    counters_.optimizer_steps = saved.optimizer_steps;
    collision.step_count = saved.collision.step_count;
    if (row_shard % plan_->row_shard_count == address_.shard) {
      count_reset_rows(row_shard, saved.collision.residents);
    }
    const RemapperState share =
        codec_->share_of(*table_, *plan_, own_row_shard, std::move(saved.collision));
    append_all(arriving, share.residents);
    append_all(collision.history, share.history);
  }
  std::ranges::sort(collision.history, {}, &PendingId::id);

  FittedResidents fitted =
      fit_residents(*table_, *plan_, *shard_, std::move(arriving), collision.step_count);
  collision.residents = std::move(fitted.residents);
  for (Resident& resident : collision.residents) resident.row += shard_->rows.begin;
  for (const ResidentMove& move : fitted.moves) {
    moves_.emplace_back(shard_->rows.begin + move.new_row, move.old_row);
  }
  std::ranges::sort(moves_);
  rows_.listed.emplace();
  for (const auto& move : moves_) rows_.listed->push_back(move.first);

  conversion_.moved_residents = count_of(moves_);
  conversion_.dropped_residents = count_of(fitted.dropped);
  conversion_.moved_history_ids = count_of(collision.history);
}

void ShardLoader::count_reset_rows(std::int64_t row_shard, const std::vector<Resident>& residents) {
  std::vector<std::int64_t> owned(residents.size());
  std::ranges::transform(residents, owned.begin(), &Resident::row);
  std::ranges::sort(owned);
  const std::int64_t width = table_->embedding_dim;
  std::vector<float> first(width);
  const MissRows miss_rows(*table_, source_.saved(), row_shard);
  source_.held_rows({.row_shard = row_shard})
      .for_each_chunk(width, [&](std::vector<std::int64_t> rows) {
        std::erase_if(rows, [&](std::int64_t row) {
          return !miss_rows.contains(row) || std::ranges::binary_search(owned, row);
        });
        const std::vector<float> weights = source_.read(0, ShardField::Weight, rows, {0, width});
        for (std::int64_t i = 0; i < count_of(rows); ++i) {
          source_.initial().fill(rows[i], 0, first);
          if (!std::equal(first.begin(), first.end(), weights.begin() + i * width)) {
            ++conversion_.reset_rows;
          }
        }
      });
}

std::vector<float> ShardLoader::read(ShardField field, std::span<const std::int64_t> rows) {
  std::vector<float> values = refits_ ? read_moved(field, rows) : read_mean(field, rows);
  if (shape_of(*table_, field) == StateShape::PerRow &&
      source_.saved().columns(source_.blocks_over(shard_->columns).begin) != shard_->columns) {
    conversion_.blended_states += count_of(values) - std::ranges::count(values, 0.0F);
  }
  return values;
}

std::vector<float> ShardLoader::read_mean(ShardField field, std::span<const std::int64_t> rows) {
  std::vector<float> values = source_.read(replicas_.begin, field, rows, shard_->columns);
  if (replicas_.size() == 1) return values;
  // In double precision, the mean of equal values is that value.
  std::vector<double> sums(values.begin(), values.end());
  for (std::int64_t replica = replicas_.begin + 1; replica < replicas_.end; ++replica) {
    values = source_.read(replica, field, rows, shard_->columns);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    values[i] = static_cast<float>(sums[i] / static_cast<double>(replicas_.size()));
  }
  return values;
}

std::vector<float> ShardLoader::read_moved(ShardField field, std::span<const std::int64_t> rows) {
  const std::int64_t width =
      shape_of(*table_, field) == StateShape::PerRow ? 1 : shard_->columns.size();
  std::vector<float> values(count_of(rows) * width);
  std::vector<std::pair<std::int64_t, std::int64_t>> sources;  // Old row, and place in `rows`.
  for (std::int64_t i = 0; i < count_of(rows); ++i) {
    if (const std::int64_t move = rows_.place_of(rows[i]); move != kNoRow) {
      sources.emplace_back(moves_[move].second, i);
    } else if (field == ShardField::Weight) {
      source_.initial().fill(rows[i], shard_->columns.begin,
                             std::span(values).subspan(i * width, width));
    }
  }
  std::ranges::sort(sources);
  std::vector<std::int64_t> old_rows(sources.size());
  std::ranges::transform(sources, old_rows.begin(), [](const auto& from) { return from.first; });
  const std::vector<float> saved = source_.read(0, field, old_rows, shard_->columns);
  for (std::int64_t i = 0; i < count_of(sources); ++i) {
    std::copy_n(saved.begin() + i * width, width, values.begin() + sources[i].second * width);
  }
  return values;
}

Conversion ShardLoader::conversion() const {
  const bool copies = plan_->sharding_type == ShardingType::DataParallel;
  if (address_.replica > 0 || (copies && address_.shard > 0)) return {};
  if (shard_->columns.begin > 0) return {.blended_states = conversion_.blended_states};
  return conversion_;
}

}  // namespace shardsim::io
