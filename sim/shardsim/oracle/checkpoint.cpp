#include "shardsim/oracle/checkpoint.h"

#include <algorithm>

#include "shardsim/core/half.h"
#include "shardsim/core/lookup.h"

namespace shardsim::sim::oracle {
namespace {

SavedTable shards_of(const TableModel& model) {
  const TableGeometry& geometry = model.geometry();
  SavedTable saved{.column_blocks = geometry.column_blocks};
  const auto& collision = model.config().managed_collision;
  for (std::size_t shard = 0; shard < geometry.row_shards.size(); ++shard) {
    if (geometry.row_shards[shard].size() == 0) continue;
    saved.row_shards.push_back(geometry.row_shards[shard]);
    saved.slot_counts.push_back(collision ? geometry.slot_counts[shard] : 0);
  }
  if (collision) saved.addressing = {collision->input_hash_size};
  if (collision && collision->kind == CollisionKind::Mpzch) {
    saved.addressing = {collision->input_hash_size, geometry.buckets.back().end,
                        collision->max_probe,
                        collision->opt_in_prob < 0 ? 0 : collision->percent_reserved_slots};
  }
  return saved;
}

class Restoration {
 public:
  Restoration(const SavedTable& saved, TableModel& model) : saved_(saved), model_(model) {}

  void copy_rows_in_place() {
    const bool same_replicas = count_of(saved_.replicas) == model_.replica_count();
    for (std::int32_t replica = 0; replica < model_.replica_count(); ++replica) {
      const Range sources =
          same_replicas ? Range{replica, replica + 1} : Range{0, count_of(saved_.replicas)};
      std::set<std::int64_t> rows;
      for (std::int64_t source = sources.begin; source < sources.end; ++source) {
        for (const SavedTable::Block& block : saved_.replicas[source]) {
          for (const auto& row : block) rows.insert(row.first);
        }
      }
      for (const std::int64_t row : rows) copy_row(sources, row, replica, row);
    }
    if (!same_replicas) return;
    for (const std::int64_t row : saved_.unsynced_rows) {
      const std::int32_t shard = row_shard_of(row);
      model_.note_trained({.row_shard = shard}, row - rows_of(shard).begin);
    }
  }

  void keep_residents_in_place() {
    for (std::int32_t shard = 0; shard < model_.row_shard_count(); ++shard) {
      CollisionState state{.step_count = saved_.collisions.front().step_count};
      for (std::size_t old = 0; old < saved_.collisions.size(); ++old) {
        if (saved_.row_shards[old] == rows_of(shard)) {
          state.history = saved_.collisions[old].history;
          state.history_capacity = saved_.collisions[old].history_capacity;
        }
        for (Resident resident : saved_.collisions[old].residents) {
          if (!rows_of(shard).contains(resident.row)) continue;
          resident.row -= rows_of(shard).begin;
          state.residents.push_back(resident);
        }
      }
      model_.collision(shard)->restore(state);
    }
  }

  std::int64_t move_residents() {
    const Owners owners(model_.config(), model_.geometry());
    std::vector<CollisionState> arriving(model_.row_shard_count(),
                                         {.step_count = saved_.collisions.front().step_count});
    for (const CollisionState& old : saved_.collisions) {
      for (const Resident& resident : old.residents) {
        arriving[owners.row_shard_of(resident.id)].residents.push_back(resident);
      }
      for (const Resident& seen : old.history) {
        arriving[owners.row_shard_of(seen.id)].history.push_back(seen);
      }
    }
    std::int64_t dropped_count = 0;
    for (std::int32_t shard = 0; shard < model_.row_shard_count(); ++shard) {
      CollisionState& state = arriving[shard];
      std::ranges::sort(state.residents, {}, &Resident::id);
      const auto rows = model_.collision(shard)->fit(state);
      dropped_count += count_of(state.residents) - count_of(rows);
      std::erase_if(state.residents, [&](const Resident& each) { return !rows.contains(each.id); });
      for (Resident& resident : state.residents) {
        copy_row({0, 1}, resident.row, 0, rows_of(shard).begin + rows.at(resident.id));
        resident.row = rows.at(resident.id);
      }
      model_.collision(shard)->restore(state);
    }
    return dropped_count;
  }

 private:
  [[nodiscard]] Range rows_of(std::int32_t shard) const {
    return model_.geometry().row_shards[shard];
  }

  [[nodiscard]] std::int32_t row_shard_of(std::int64_t row) const {
    const std::vector<Range>& shards = model_.geometry().row_shards;
    const auto found =
        std::ranges::partition_point(shards, [&](Range rows) { return rows.end <= row; });
    return static_cast<std::int32_t>(found - shards.begin());
  }

  /// The row's weights, momentum1 and exp_avg_sq, each with a value for every column of the table.
  [[nodiscard]] std::array<std::vector<float>, 3> spread_row(std::int64_t replica,
                                                             std::int64_t row) const {
    std::array<std::vector<float>, 3> spread;
    spread.fill(std::vector<float>(model_.config().embedding_dim));
    model_.shard({}).initial().fill(row, 0, spread[0]);
    for (std::size_t block = 0; block < saved_.column_blocks.size(); ++block) {
      const auto found = saved_.replicas[replica][block].find(row);
      if (found == saved_.replicas[replica][block].end()) continue;
      const Range columns = saved_.column_blocks[block];
      const RowShape shape = row_shape(model_.config().optimizer.type, columns.size());
      const std::array widths{shape.weights, shape.momentum1, shape.exp_avg_sq};
      auto values = found->second.begin();
      for (std::size_t field = 0; field < widths.size(); values += widths[field++]) {
        for (std::int64_t i = 0; widths[field] > 0 && i < columns.size(); ++i) {
          spread[field][columns.begin + i] = values[i % widths[field]];
        }
      }
    }
    return spread;
  }

  /// The mean of a spread state, summed saved block by saved block.
  [[nodiscard]] float mean_over(const std::vector<float>& spread, Range columns) const {
    double sum = 0;
    for (const Range block : saved_.column_blocks) {
      const auto shared = std::min(block.end, columns.end) - std::max(block.begin, columns.begin);
      if (shared > 0) sum += static_cast<double>(shared) * spread[block.begin];
    }
    return static_cast<float>(sum / static_cast<double>(columns.size()));
  }

  [[nodiscard]] std::vector<float> block_of(const std::array<std::vector<float>, 3>& spread,
                                            Range columns) const {
    const OptimizerType optimizer = model_.config().optimizer.type;
    const std::array kinds{StateKind::PerElement, momentum1_kind(optimizer),
                           exp_avg_sq_kind(optimizer)};
    std::vector<float> values;
    for (std::size_t field = 0; field < kinds.size(); ++field) {
      if (kinds[field] == StateKind::PerRow) values.push_back(mean_over(spread[field], columns));
      if (kinds[field] != StateKind::PerElement) continue;
      values.insert(values.end(), spread[field].begin() + columns.begin,
                    spread[field].begin() + columns.end);
    }
    return values;
  }

  void copy_row(Range sources, std::int64_t old_row, std::int32_t replica, std::int64_t new_row) {
    const std::int32_t shard = row_shard_of(new_row);
    for (std::int32_t block = 0; block < model_.block_count(); ++block) {
      const Range columns = model_.geometry().column_blocks[block];
      ModelRow& row = model_.shard({replica, block, shard}).touch(new_row - rows_of(shard).begin);
      std::vector<double> sums(row.values.size(), -0.0);
      for (std::int64_t source = sources.begin; source < sources.end; ++source) {
        const std::vector<float> values = block_of(spread_row(source, old_row), columns);
        for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
      }
      for (std::int64_t i = 0; i < count_of(sums); ++i) {
        const auto mean = static_cast<float>(sums[i] / static_cast<double>(sources.size()));
        const bool is_half = i < columns.size() && model_.config().data_type == Precision::Fp16;
        row.values[i] = is_half ? from_fp16(to_fp16(mean)) : mean;
      }
      row.trained = true;
    }
  }

  const SavedTable& saved_;
  TableModel& model_;
};

void save_rows(const TableModel& model, std::int32_t row_shard, SavedTable& saved) {
  const std::int64_t first_row = model.geometry().row_shards[row_shard].begin;
  for (std::int32_t replica = 0; replica < model.replica_count(); ++replica) {
    for (std::int32_t block = 0; block < model.block_count(); ++block) {
      for (const auto& [row, known] : model.shard({replica, block, row_shard}).touched()) {
        saved.replicas[replica][block][first_row + row] = known.values;
      }
    }
  }
  for (const std::int64_t row : model.unsynced_rows(row_shard)) {
    saved.unsynced_rows.insert(first_row + row);
  }
  if (model.collision(row_shard) == nullptr) return;
  saved.collisions.push_back(model.collision(row_shard)->state());
  for (Resident& resident : saved.collisions.back().residents) resident.row += first_row;
}

}  // namespace

SavedTable saved_table_of(const TableModel& model) {
  SavedTable saved = shards_of(model);
  saved.replicas.assign(model.replica_count(), std::vector<SavedTable::Block>(model.block_count()));
  for (std::int32_t shard = 0; shard < model.row_shard_count(); ++shard) {
    if (model.geometry().row_shards[shard].size() > 0) save_rows(model, shard, saved);
  }
  for (std::int32_t feature = 0; feature < count_of(features_of(model.config())); ++feature) {
    saved.position_weights.push_back(model.position_weights(feature));
  }
  saved.training_steps = model.training_steps();
  return saved;
}

std::int64_t restore(const SavedTable& saved, TableModel& model) {
  model.resume_after(saved.training_steps);
  for (std::int32_t feature = 0; feature < count_of(saved.position_weights); ++feature) {
    model.position_weights(feature) = saved.position_weights[feature];
  }
  Restoration restoration(saved, model);
  if (const auto& collision = model.config().managed_collision) {
    const SavedTable now = shards_of(model);
    const bool same_shards =
        now.row_shards == saved.row_shards && now.slot_counts == saved.slot_counts;
    if (now.addressing != saved.addressing ||
        (collision->kind == CollisionKind::Mch && !same_shards)) {
      return restoration.move_residents();
    }
    restoration.keep_residents_in_place();
  }
  restoration.copy_rows_in_place();
  return 0;
}

}  // namespace shardsim::sim::oracle
