#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "shardsim/checkpoint/safetensors.h"
#include "shardsim/collision/remapper.h"
#include "shardsim/core/lookup.h"

namespace shardsim {

/// The tensors that a saved shard can have.
enum class ShardField : std::uint8_t {
  Weight,
  Momentum1,
  ExpAvgSq,
  HeldRows,
  OptimizerSteps,
  UnsyncedRows,
  ResidentIds,
  ResidentRows,
  ResidentCounts,
  ResidentTimes,
  CollisionSteps,
  HistoryIds,
  HistoryCounts,
  HistoryTimes,
  HistoryCapacity,
};

/// A shard's state other than its rows' values. Rows are global.
struct ShardCounters {
  std::int64_t optimizer_steps = 0;
  std::vector<std::int64_t> unsynced_rows;  ///< Those that 2D replicas have yet to average.
  RemapperState collision;
};

/// How state is named and laid out in shard files. Derive from it to follow another model's keys,
/// such as those with a module's path in front.
class CheckpointCodec {
 public:
  using Integers = std::map<ShardField, std::vector<std::int64_t>>;
  /// Throws if the shard lacks the field.
  using IntegerReader = std::function<std::vector<std::int64_t>(ShardField)>;

  virtual ~CheckpointCodec() = default;

  /// TorchRec's key, where it has one. It does not depend on the plan.
  [[nodiscard]] virtual std::string key_of(const TableConfig& table, ShardField field) const;
  [[nodiscard]] virtual std::string position_weights_key(const Lookup& lookup) const;
  /// Null if the file has no such tensor.
  [[nodiscard]] virtual const io::TensorEntry* find(const io::TensorEntries& file,
                                                    const TableConfig& table,
                                                    ShardField field) const;

  [[nodiscard]] virtual Integers encode(const TableConfig& table,
                                        const ShardCounters& counters) const;
  /// Throws io::FormatError if the fields do not agree.
  [[nodiscard]] virtual ShardCounters decode(const TableConfig& table,
                                             const IntegerReader& read) const;

  /// The part of a saved shard's residents and history that belongs to a row shard of `plan`.
  [[nodiscard]] virtual RemapperState share_of(const TableConfig& table, const TablePlan& plan,
                                               std::int32_t row_shard, RemapperState saved) const;
};

}  // namespace shardsim
