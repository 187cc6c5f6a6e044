#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checkpoint/checkpoint_codec.h"
#include "shardsim/checkpoint/manifest.h"
#include "shardsim/checkpoint/safetensors.h"
#include "shardsim/core/initial_weights.h"
#include "shardsim/kernels/row_store.h"

namespace shardsim::io {

/// A checkpoint's files. No byte is handed out before its block has matched its checksum; whatever
/// is wrong is a CheckpointError that names the file. One file is open, and one block held, at a
/// time, so reads should ascend.
class CheckpointReader {
 public:
  CheckpointReader(FileSystem& files, std::string directory);

  [[nodiscard]] const std::string& directory() const { return directory_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// Requires a name of the manifest's.
  [[nodiscard]] const SavedTable& table(const std::string& name) const;
  /// Refuses a model with other tables, shapes or optimizers, and says what differs.
  void require_model(const EmbeddingsConfig& config, const ShardingPlan& plan) const;
  /// Reads every file to its end.
  void verify();

  [[nodiscard]] const TensorEntries& entries(const std::string& file);
  /// Reads elements from the `first` on, which must lie within the tensor. F16 is widened.
  void read_floats(const std::string& file, const TensorEntry& tensor, std::int64_t first,
                   std::span<float> values);
  [[nodiscard]] std::vector<std::int64_t> read_integers(const std::string& file,
                                                        const TensorEntry& tensor);
  /// An F32 tensor that is not sharded.
  [[nodiscard]] SavedTensor read_tensor(const std::string& key);
  [[nodiscard]] std::vector<float> read_position_weights(const std::string& key,
                                                         std::int64_t length);
  [[nodiscard]] TrainingState read_training_state();

  [[nodiscard]] CheckpointError damaged(const std::string& file, const std::string& cause) const;

 private:
  void read(const std::string& file, std::int64_t offset, std::span<char> bytes);
  void open(const std::string& file);
  void load_block(std::int64_t block);

  FileSystem* files_;
  std::string directory_;
  Manifest manifest_;
  std::map<std::string, const SavedTable*> tables_;
  std::map<std::string, TensorEntries> entries_;
  std::string open_name_;
  std::unique_ptr<FileReader> open_file_;
  std::int64_t block_index_ = -1;
  std::string block_;
  std::vector<std::uint16_t> halves_;
};

inline constexpr std::array kValueFields = {ShardField::Weight, ShardField::Momentum1,
                                            ShardField::ExpAvgSq};

/// For one of kValueFields.
[[nodiscard]] StateShape shape_of(const TableConfig& table, ShardField field);
/// How a field of so many rows and columns is saved.
[[nodiscard]] TensorEntry entry_for(const TableConfig& table, ShardField field,
                                    std::int64_t row_count, std::int64_t width);

[[nodiscard]] constexpr Range overlap_of(Range a, Range b) {
  const std::int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// Ascending global rows of a shard: all of them, which costs no memory, or just those listed.
struct RowList {
  Range shard;
  std::optional<std::vector<std::int64_t>> listed;

  [[nodiscard]] std::int64_t size() const { return listed ? count_of(*listed) : shard.size(); }

  /// The position in the list of a row of the shard, or kNoRow.
  [[nodiscard]] std::int64_t place_of(std::int64_t row) const {
    if (!listed) return row - shard.begin;
    const auto found = std::ranges::lower_bound(*listed, row);
    return found != listed->end() && *found == row ? found - listed->begin() : kNoRow;
  }

  /// Calls `visit(rows)` on parts whose values, `width` to a row, take about a mebibyte.
  template <typename Visit>
  void for_each_chunk(std::int64_t width, const Visit& visit) const {
    const std::int64_t chunk_size = std::max<std::int64_t>((std::int64_t{1} << 18) / width, 1);
    std::vector<std::int64_t> rows;
    for (std::int64_t first = 0; first < size(); first += count_of(rows)) {
      rows.resize(std::min(chunk_size, size() - first));
      if (listed) {
        std::copy_n(listed->begin() + first, rows.size(), rows.begin());
      } else {
        std::iota(rows.begin(), rows.end(), shard.begin + first);
      }
      visit(rows);
    }
  }
};

/// One saved table, read by global row and column whatever its shards were.
class SavedRows {
 public:
  struct Place {
    std::int64_t replica = 0;
    std::int64_t block = 0;
    std::int64_t row_shard = 0;
  };

  /// `wanted` describes the table that is being loaded. The arguments outlive this.
  SavedRows(CheckpointReader& reader, const CheckpointCodec& codec, const EmbeddingsConfig& config,
            const TableConfig& table, const SavedTable& wanted);

  [[nodiscard]] const SavedTable& saved() const { return *saved_; }
  [[nodiscard]] const InitialWeights& initial() const { return initial_; }
  /// The row shards, or column blocks, that have a part of the range.
  [[nodiscard]] Range row_shards_over(Range rows) const;
  [[nodiscard]] Range blocks_over(Range columns) const;

  [[nodiscard]] const RowList& held_rows(Place place);
  [[nodiscard]] ShardCounters counters(std::int64_t replica, std::int64_t row_shard);
  /// One of kValueFields of ascending rows. A row that was not held has its initial values. State
  /// that is kept per row is the mean, over `columns`, of the value of each column's saved block.
  [[nodiscard]] std::vector<float> read(std::int64_t replica, ShardField field,
                                        std::span<const std::int64_t> rows, Range columns);

 private:
  [[nodiscard]] std::int64_t index_of(Place place) const;
  [[nodiscard]] const TensorEntry& require(const std::string& file, ShardField field);
  void require_rows_in(const std::string& file, const std::vector<std::int64_t>& rows, Range shard);
  /// Writes `columns` of each row, or its one value, `stride` apart.
  void read_block(Place place, ShardField field, std::span<const std::int64_t> rows, Range columns,
                  std::span<float> values, std::int64_t stride);

  CheckpointReader* reader_;
  const CheckpointCodec* codec_;
  const TableConfig* table_;
  const SavedTable* saved_;
  InitialWeights initial_;
  std::string initializer_differences_;
  std::map<std::int64_t, RowList> held_rows_;
};

}  // namespace shardsim::io
