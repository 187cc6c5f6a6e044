#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/core/initial_weights.h"
#include "shardsim/oracle/interval.h"
#include "shardsim/oracle/optimizer.h"

namespace shardsim::sim::oracle {

struct ModelRow {
  std::vector<float> values;  ///< As RowShape says.
  bool trained = false;       ///< Since it was last reset.
};

/// The verified state of one shard: the rows that were touched, by local row. Any other has its
/// initial weights, and zeros for optimizer state.
class ShardModel {
 public:
  ShardModel(const InitialWeights& initial, RowShape shape, Range rows, Range columns)
      : initial_(initial), shape_(shape), rows_(rows), columns_(columns) {}

  [[nodiscard]] const InitialWeights& initial() const { return initial_; }
  [[nodiscard]] RowShape shape() const { return shape_; }
  [[nodiscard]] Range rows() const { return rows_; }
  [[nodiscard]] Range columns() const { return columns_; }
  [[nodiscard]] const std::map<std::int64_t, ModelRow>& touched() const { return touched_; }

  void fill_initial_values(std::int64_t row, std::vector<float>& values) const {
    values.assign(shape_.size(), 0.0F);
    initial_.fill(rows_.begin + row, columns_.begin, std::span(values).first(shape_.weights));
  }

  ModelRow& touch(std::int64_t row) {
    const auto [place, is_new] = touched_.try_emplace(row);
    if (is_new) fill_initial_values(row, place->second.values);
    return place->second;
  }

  void reset(std::int64_t row) {
    if (touched_.erase(row) > 0) touch(row);
  }

 private:
  InitialWeights initial_;
  RowShape shape_;
  Range rows_;
  Range columns_;
  std::map<std::int64_t, ModelRow> touched_;
};

/// The rows of a shard that a phase changes. Their values are worked out one row at a time, from
/// that row's present state, because intervals take four times the memory of floats.
struct ShardPrediction {
  std::vector<std::int64_t> rows;  ///< Local, ascending.
  /// Fills in what `rows[index]` becomes, as RowShape says.
  std::function<void(std::size_t index, std::vector<Interval>& values)> predict;
};

}  // namespace shardsim::sim::oracle
