#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"
#include "shardsim/core/observer.h"
#include "shardsim/tensor/tensor.h"

namespace shardsim {

enum class StateShape : std::uint8_t { None, PerRow, PerElement };

/// What an optimizer keeps: Adagrad's sum or the first moment, then the second moment.
struct OptimizerState {
  StateShape momentum1 = StateShape::None;
  StateShape exp_avg_sq = StateShape::None;
};

[[nodiscard]] OptimizerState state_of(OptimizerType type);

/// The weights and optimizer state of one shard, by local row. Work reaches it in stream order,
/// declaring `region()` and holding a reference. A row outside the shard is a ShapeError.
class RowStore {
 public:
  /// The part of `table` at these global rows and columns, flat or sparse as the config says.
  RowStore(Stream& stream, const EmbeddingsConfig& config, const TableConfig& table, Range rows,
           Range columns);

  [[nodiscard]] Region region() const;
  [[nodiscard]] std::int64_t row_count() const;
  [[nodiscard]] std::int64_t width() const;
  /// Values per row in each state as allocated: 0, 1 or the width.
  [[nodiscard]] std::int64_t momentum1_width() const;
  [[nodiscard]] std::int64_t exp_avg_sq_width() const;
  /// Whether the state is kept per row or per element, which a width of 1 would hide.
  [[nodiscard]] OptimizerState state() const;

  /// The rows that take memory: all of a flat store, and those made so far of a sparse one.
  [[nodiscard]] std::int64_t held_row_count() const;
  [[nodiscard]] std::vector<std::int64_t> held_rows() const;

  /// A row that is not held reads as its first value, and stays unmade.
  [[nodiscard]] RowValues read(std::span<const std::int64_t> rows) const;
  /// An fp16 store rounds the weights to nearest.
  void write(const RowValues& values);
  /// Gives the rows their first values, and zeroes their optimizer state.
  void reset(std::span<const std::int64_t> rows);
};

}  // namespace shardsim
