#include "shardsim/checkpoint/checkpoint_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "shardsim/core/half.h"
#include "shardsim/core/hash.h"
#include "shardsim/os/format_error.h"

namespace shardsim::io {
namespace {

template <typename T>
std::span<char> writable_chars(std::span<T> values) {
  return {reinterpret_cast<char*>(values.data()), values.size_bytes()};
}

Range parts_over(const std::vector<std::int64_t>& offsets, Range range) {
  if (range.size() == 0) return {};
  return {std::ranges::upper_bound(offsets, range.begin) - offsets.begin() - 1,
          std::ranges::lower_bound(offsets, range.end) - offsets.begin()};
}

}  // namespace

CheckpointReader::CheckpointReader(FileSystem& files, std::string directory)
    : files_(&files),
      directory_(std::move(directory)),
      manifest_(read_manifest(files, directory_)) {
  for (const SavedTable& table : manifest_.tables) {
    if (!tables_.emplace(table.name, &table).second) {
      throw damaged(kManifestName, fmt::format("it lists table {:?} twice", table.name));
    }
  }
}

const SavedTable& CheckpointReader::table(const std::string& name) const {
  return *tables_.at(name);
}

void CheckpointReader::require_model(const EmbeddingsConfig& config,
                                     const ShardingPlan& plan) const {
  constexpr std::size_t kMostShown = 5;
  std::vector<std::string> differences;
  auto unmatched = tables_;
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    const SavedTable wanted = describe_table(config, config.tables[index], plan.tables[index]);
    if (unmatched.erase(wanted.name) == 0) {
      differences.push_back(fmt::format("table {:?} is not in the checkpoint", wanted.name));
    } else if (const std::string text =
                   differences_of(table(wanted.name).identity, wanted.identity);
               !text.empty()) {
      differences.push_back(fmt::format("table {:?}: {}", wanted.name, text));
    }
  }
  for (const auto& saved : unmatched) {
    differences.push_back(fmt::format("table {:?} is only in the checkpoint", saved.first));
  }
  if (differences.empty()) return;
  std::string cause = fmt::format("the checkpoint in {:?} is of another model", directory_);
  for (std::size_t i = 0; i < std::min(differences.size(), kMostShown); ++i) {
    cause += (i == 0 ? ": " : "; ") + differences[i];
  }
  if (differences.size() > kMostShown) {
    cause += fmt::format("; and {} more tables", differences.size() - kMostShown);
  }
  throw CheckpointError(cause,
                        "Use the tables, shapes and optimizers that it was saved with. The plan, "
                        "world size, kernels and learning rates may change.");
}

void CheckpointReader::verify() {
  for (const auto& [name, file] : manifest_.files) {
    static_cast<void>(entries(name));
    open(name);
    for (std::int64_t block = 0; block < count_of(file.checksums); ++block) load_block(block);
  }
}

const TensorEntries& CheckpointReader::entries(const std::string& file) {
  if (const auto known = entries_.find(file); known != entries_.end()) return known->second;
  try {
    const std::int64_t room = manifest_.files.at(file).size - kHeaderSizeBytes;
    require_format(room >= 0, "it is too short to have a header");
    std::int64_t size = 0;
    read(file, 0, writable_chars(std::span(&size, 1)));
    require_format(size >= 0 && size <= std::min(room, kMaxHeaderBytes),
                   "its header has an impossible size");
    std::string header(size, '\0');
    read(file, kHeaderSizeBytes, header);
    TensorEntries parsed = parse_header(header, room + kHeaderSizeBytes);
    return entries_[file] = std::move(parsed);
  } catch (const FormatError& error) {
    throw damaged(file, error.what());
  }
}

void CheckpointReader::read_floats(const std::string& file, const TensorEntry& tensor,
                                   std::int64_t first, std::span<float> values) {
  const std::int64_t offset = tensor.offset + first * bytes_per_element(tensor.dtype);
  if (tensor.dtype == Dtype::F32) return read(file, offset, writable_chars(values));
  halves_.resize(values.size());
  read(file, offset, writable_chars(std::span(halves_)));
  std::ranges::transform(halves_, values.begin(), from_fp16);
}

std::vector<std::int64_t> CheckpointReader::read_integers(const std::string& file,
                                                          const TensorEntry& tensor) {
  if (tensor.dtype != Dtype::I64 || tensor.shape.size() != 1) {
    throw damaged(file, "a list of ids, rows or counts is not an I64 vector");
  }
  std::vector<std::int64_t> values(tensor.shape[0]);
  read(file, tensor.offset, writable_chars(std::span(values)));
  return values;
}

SavedTensor CheckpointReader::read_tensor(const std::string& key) {
  const std::string& file = manifest_.files.begin()->first;
  const TensorEntries& tensors = entries(file);
  const auto found = tensors.find(key);
  if (found == tensors.end() || found->second.dtype != Dtype::F32) {
    throw damaged(file, fmt::format("it has no F32 tensor {:?}", key));
  }
  const TensorEntry& entry = found->second;
  SavedTensor tensor{entry.shape, std::vector<float>(entry.size_bytes() / sizeof(float))};
  read_floats(file, entry, 0, tensor.values);
  return tensor;
}

std::vector<float> CheckpointReader::read_position_weights(const std::string& key,
                                                           std::int64_t length) {
  SavedTensor tensor = read_tensor(key);
  if (count_of(tensor.values) == length) return std::move(tensor.values);
  throw damaged(manifest_.files.begin()->first, fmt::format("{:?} has the wrong length", key));
}

TrainingState CheckpointReader::read_training_state() {
  TrainingState state{manifest_.position};
  for (const std::string& key : manifest_.tensors) {
    if (!state.tensors.contains(key)) state.tensors[key] = read_tensor(key);
  }
  return state;
}

CheckpointError CheckpointReader::damaged(const std::string& file, const std::string& cause) const {
  return damaged_file(directory_ + "/" + file, cause);
}

void CheckpointReader::read(const std::string& file, std::int64_t offset, std::span<char> bytes) {
  open(file);
  while (!bytes.empty()) {
    load_block(offset / kBlockBytes);
    const std::size_t count = block_.copy(bytes.data(), bytes.size(), offset % kBlockBytes);
    SHARDSIM_ASSERT(count > 0);
    bytes = bytes.subspan(count);
    offset += static_cast<std::int64_t>(count);
  }
}

void CheckpointReader::open(const std::string& file) {
  if (file == open_name_) return;
  std::unique_ptr<FileReader> opened = files_->open(directory_ + "/" + file);
  if (!opened) throw damaged(file, "it is missing");
  if (const std::int64_t saved = manifest_.files.at(file).size; opened->size() != saved) {
    throw damaged(file, fmt::format("it is {}: it has {} bytes, and was saved with {}",
                                    opened->size() < saved ? "truncated" : "too long",
                                    opened->size(), saved));
  }
  open_file_ = std::move(opened);
  open_name_ = file;
  block_index_ = -1;
}

void CheckpointReader::load_block(std::int64_t block) {
  if (block == block_index_) return;
  block_index_ = -1;
  const SavedFile& file = manifest_.files.at(open_name_);
  const std::int64_t begin = block * kBlockBytes;
  SHARDSIM_ASSERT(begin < file.size);
  block_.resize(std::min(kBlockBytes, file.size - begin));
  if (!open_file_->read(begin, block_)) throw damaged(open_name_, "it is truncated");
  if (hash_text(block_) != file.checksums[block]) {
    throw damaged(open_name_,
                  fmt::format("it was altered: bytes {} to {} do not match their checksum", begin,
                              begin + count_of(block_) - 1));
  }
  block_index_ = block;
}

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
