#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/checkpoint/checkpoint_reader.h"

namespace shardsim::io {

/// One copy of one shard of a plan.
struct ShardAddress {
  std::int32_t table = 0;
  std::int32_t shard = 0;
  std::int32_t replica = 0;
};

/// What a checkpoint gives one shard of any plan. Every rule of conversion is here, so that loading
/// and offline resharding cannot differ. Rows are global throughout.
class ShardLoader {
 public:
  /// The model must have passed `require_model`. The arguments outlive this. Throws
  /// CheckpointError for counters that the shard could not go on from.
  ShardLoader(CheckpointReader& reader, const CheckpointCodec& codec,
              const EmbeddingsConfig& config, const ShardingPlan& plan, ShardAddress address);

  /// The rows that may differ from their initial values.
  [[nodiscard]] const RowList& rows() const { return rows_; }
  [[nodiscard]] const ShardCounters& counters() const { return counters_; }
  /// One of kValueFields that the table has, of ascending rows of the shard.
  [[nodiscard]] std::vector<float> read(ShardField field, std::span<const std::int64_t> rows);
  /// This shard's part of the table's total, once each field of `rows()` has been read once.
  [[nodiscard]] Conversion conversion() const;

 private:
  [[nodiscard]] bool keeps_its_rows() const;
  void take_rows_in_place();
  void take_counters_in_place();
  void refit_residents();
  void require_possible_state(std::uint64_t seed) const;
  void count_reset_rows(std::int64_t row_shard, const std::vector<Resident>& residents);
  [[nodiscard]] std::vector<float> read_mean(ShardField field, std::span<const std::int64_t> rows);
  [[nodiscard]] std::vector<float> read_moved(ShardField field, std::span<const std::int64_t> rows);

  const CheckpointCodec* codec_;
  const TableConfig* table_;
  const TablePlan* plan_;
  const Shard* shard_;
  ShardAddress address_;
  SavedTable wanted_;
  SavedRows source_;
  Range replicas_;  ///< The saved ones that it is the mean of.
  bool refits_ = false;
  std::vector<std::pair<std::int64_t, std::int64_t>> moves_;  ///< New row and old, ascending.
  RowList rows_;
  ShardCounters counters_;
  Conversion conversion_;
};

/// The copies that a plan has of each shard of a table.
[[nodiscard]] std::int32_t replica_count_of(const ShardingPlan& plan, std::int32_t table);

}  // namespace shardsim::io
