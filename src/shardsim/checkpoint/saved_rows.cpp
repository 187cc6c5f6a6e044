#include "shardsim/checkpoint/saved_rows.h"

#include <fmt/core.h>

#include <functional>

#include "shardsim/os/format_error.h"

namespace shardsim::io {
namespace {

Range parts_over(const std::vector<std::int64_t>& offsets, Range range) {
  if (range.size() == 0) return {};
  return {std::ranges::upper_bound(offsets, range.begin) - offsets.begin() - 1,
          std::ranges::lower_bound(offsets, range.end) - offsets.begin()};
}

}  // namespace

StateShape shape_of(const TableConfig& table, ShardField field) {
  if (field == ShardField::Weight) return StateShape::PerElement;
  const OptimizerState state = state_of(table.optimizer.type);
  return field == ShardField::Momentum1 ? state.momentum1 : state.exp_avg_sq;
}

TensorEntry entry_for(const TableConfig& table, ShardField field, std::int64_t row_count,
                      std::int64_t width) {
  const bool halves = field == ShardField::Weight && table.data_type == Precision::Fp16;
  TensorEntry entry{halves ? Dtype::F16 : Dtype::F32, {row_count}};
  if (shape_of(table, field) == StateShape::PerElement) entry.shape.push_back(width);
  return entry;
}

SavedRows::SavedRows(CheckpointReader& reader, const CheckpointCodec& codec,
                     const EmbeddingsConfig& config, const TableConfig& table,
                     const SavedTable& wanted)
    : reader_(&reader),
      codec_(&codec),
      table_(&table),
      saved_(&reader.table(table.name)),
      initial_(config, table),
      initializer_differences_(differences_of(saved_->initializer, wanted.initializer)) {}

Range SavedRows::row_shards_over(Range rows) const { return parts_over(saved_->row_offsets, rows); }

Range SavedRows::blocks_over(Range columns) const {
  return parts_over(saved_->column_offsets, columns);
}

const RowList& SavedRows::held_rows(Place place) {
  const std::int64_t index = index_of(place);
  if (const auto known = held_rows_.find(index); known != held_rows_.end()) return known->second;
  const std::string& file = saved_->files[index];
  RowList rows{saved_->rows(place.row_shard)};
  if (const auto* listed = codec_->find(reader_->entries(file), *table_, ShardField::HeldRows)) {
    rows.listed = reader_->read_integers(file, *listed);
    require_rows_in(file, *rows.listed, rows.shard);
  }
  if (rows.size() < rows.shard.size() && !initializer_differences_.empty()) {
    throw CheckpointError(
        fmt::format("table {:?} was saved in {:?} without its untouched rows, which depend on its "
                    "initializer: {}",
                    table_->name, reader_->directory(), initializer_differences_),
        "Use the checkpoint's settings, or write the table whole with `shardsim reshard --world 1` "
        "under them.");
  }
  for (const ShardField field : kValueFields) {
    if (shape_of(*table_, field) == StateShape::None) continue;
    const TensorEntry& entry = require(file, field);
    const TensorEntry expected =
        entry_for(*table_, field, rows.size(), saved_->columns(place.block).size());
    if (entry.dtype != expected.dtype || entry.shape != expected.shape) {
      throw reader_->damaged(
          file, fmt::format("{:?} has the wrong type or shape", codec_->key_of(*table_, field)));
    }
  }
  return held_rows_[index] = std::move(rows);
}

ShardCounters SavedRows::counters(std::int64_t replica, std::int64_t row_shard) {
  const std::string& file = saved_->files[index_of({replica, 0, row_shard})];
  const Range rows = saved_->rows(row_shard);
  try {
    ShardCounters counters = codec_->decode(*table_, [&](ShardField field) {
      return reader_->read_integers(file, require(file, field));
    });
    require_rows_in(file, counters.unsynced_rows, rows);
    for (const Resident& resident : counters.collision.residents) {
      require_format(rows.contains(resident.row), "a resident's row is outside its shard");
    }
    return counters;
  } catch (const FormatError& error) {
    throw reader_->damaged(file, error.what());
  }
}

std::vector<float> SavedRows::read(std::int64_t replica, ShardField field,
                                   std::span<const std::int64_t> rows, Range columns) {
  const Range blocks = blocks_over(columns);
  const bool per_row = shape_of(*table_, field) == StateShape::PerRow;
  std::vector<float> values(count_of(rows) * (per_row ? 1 : columns.size()));
  if (rows.empty()) return values;
  std::vector<double> sums(per_row ? rows.size() : 0);
  for (std::int64_t block = blocks.begin; block < blocks.end; ++block) {
    const Range part = overlap_of(columns, saved_->columns(block));
    read_block({replica, block}, field, rows, part,
               std::span(values).subspan(per_row ? 0 : part.begin - columns.begin),
               per_row ? 1 : columns.size());
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] += static_cast<double>(part.size()) * values[i];
    }
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    values[i] = static_cast<float>(sums[i] / static_cast<double>(columns.size()));
  }
  return values;
}

std::int64_t SavedRows::index_of(Place place) const {
  return (place.replica * saved_->block_count() + place.block) * saved_->row_shard_count() +
         place.row_shard;
}

const TensorEntry& SavedRows::require(const std::string& file, ShardField field) {
  if (const auto* entry = codec_->find(reader_->entries(file), *table_, field)) return *entry;
  throw reader_->damaged(file, fmt::format("it has no {:?}", codec_->key_of(*table_, field)));
}

void SavedRows::require_rows_in(const std::string& file, const std::vector<std::int64_t>& rows,
                                Range shard) {
  if (rows.empty() || (shard.contains(rows.front()) && shard.contains(rows.back()) &&
                       std::ranges::adjacent_find(rows, std::greater_equal{}) == rows.end())) {
    return;
  }
  throw reader_->damaged(
      file, fmt::format("the rows of table {:?} do not ascend within their shard", table_->name));
}

void SavedRows::read_block(Place place, ShardField field, std::span<const std::int64_t> rows,
                           Range columns, std::span<float> values, std::int64_t stride) {
  const bool per_row = shape_of(*table_, field) == StateShape::PerRow;
  const Range block = saved_->columns(place.block);
  for (std::int64_t i = 0; i < count_of(rows);) {
    place.row_shard = row_shards_over({rows[i], rows[i] + 1}).begin;
    const RowList& held = held_rows(place);
    const std::string& file = saved_->files[index_of(place)];
    const TensorEntry& tensor = require(file, field);
    for (; i < count_of(rows) && held.shard.contains(rows[i]); ++i) {
      const std::span<float> row = values.subspan(i * stride, per_row ? 1 : columns.size());
      if (const std::int64_t at = held.place_of(rows[i]); at != kNoRow) {
        reader_->read_floats(file, tensor,
                             per_row ? at : at * block.size() + columns.begin - block.begin, row);
      } else if (field == ShardField::Weight) {
        initial_.fill(rows[i], columns.begin, row);
      } else {
        std::ranges::fill(row, 0.0F);
      }
    }
  }
}

}  // namespace shardsim::io
