#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "shardsim/checkpoint/checkpoint_codec.h"
#include "shardsim/checkpoint/checkpoint_reader.h"
#include "shardsim/checkpoint/row_list.h"
#include "shardsim/core/initial_weights.h"
#include "shardsim/kernels/row_store.h"

namespace shardsim::io {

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
  /// One of kValueFields of ascending rows. A row that was not held has its first values. State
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
