#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardsim/core/observer.h"
#include "shardsim/oracle/table_model.h"

namespace shardsim::sim::oracle {

/// The backward pass and the optimizer step of one table. It changes no value of the model: the
/// checks do, once they have verified what the ranks computed.
class TableUpdate {
 public:
  /// The gradient of a rank's output of one of the table's features, shaped like that output.
  using Gradients = std::function<const Vectors&(std::int32_t feature, Rank rank)>;

  TableUpdate(TableModel& model, const TableStep& step, const Gradients& gradients,
              const OwnFormula* own_formula = nullptr);

  /// Valid while this object is.
  [[nodiscard]] ShardPrediction predict_shard(ShardKey key) const;
  /// Empty without a feature processor.
  [[nodiscard]] const std::vector<Interval>& position_weights(std::int32_t feature) const {
    return position_weights_[feature];
  }

 private:
  struct Occurrence {
    float weight;
    const Interval* gradient;  ///< As wide as the table.
    const float* terms;        ///< What it adds to the row's sums, if those are plain floats.
  };

  /// The occurrences of each row of one replica's row shard.
  using RowOccurrences = std::map<std::int64_t, std::vector<Occurrence>>;

  [[nodiscard]] std::int32_t group_size() const;
  /// What one rank's gradient adds to a row's sum.
  [[nodiscard]] Interval share_of(Interval gradient) const;
  [[nodiscard]] std::vector<Interval> received_gradients(const RoutedFeature& routed,
                                                         const Vectors& gradient) const;
  void add_position_gradient(const SentId& sent, std::int32_t replica, const Interval* gradient,
                             Sum& sum) const;
  void sum_gradients(std::span<const Occurrence> occurrences, Range columns,
                     std::span<Interval> sums) const;
  void predict_row(ShardKey key, const RowOccurrences::value_type& row,
                   std::vector<Interval>& values) const;

  TableModel& model_;
  OptimizerStep optimizer_;
  std::vector<std::vector<Interval>> received_;
  std::vector<std::vector<float>> received_floats_;       ///< The same; empty unless all are exact.
  std::vector<std::vector<RowOccurrences>> occurrences_;  ///< By replica, then by row shard.
  std::vector<std::vector<Interval>> position_weights_;
  // Kept from row to row for their memory alone.
  mutable std::vector<const float*> terms_;
  mutable std::vector<Interval> gradient_;
};

}  // namespace shardsim::sim::oracle
