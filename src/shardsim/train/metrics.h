#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardsim/comm/communicator.h"

namespace shardsim {

/// The binary cross-entropy of a logit, in nats.
[[nodiscard]] double log_loss(double logit, double label);

/// How well logits predicted labels. A figure is absent where it is undefined: all of them without
/// samples, and the AUC and normalised entropy unless both labels occur.
struct Metrics {
  std::int64_t samples = 0;
  std::int64_t positives = 0;
  std::optional<double> loss;  ///< The mean.
  /// The chance that a positive has a higher logit than a negative, with a tie as half.
  std::optional<double> auc;
  double auc_error_bound = 0;  ///< 0 unless there were more distinct logits than bins.
  /// The loss, over that of always predicting the share of positives.
  std::optional<double> normalized_entropy;
};

/// Sums up one rank's predictions in bounded memory.
///
/// Each distinct logit has a bin of its own until there are too many. From then on the logits lose
/// as few low bits as will make them fit, and the pairs within a bin count as ties. The bins that
/// result depend on neither the order of the samples nor their ranks.
class MetricsAccumulator {
 public:
  explicit MetricsAccumulator(std::int64_t most_bins = std::int64_t{1} << 16);

  /// Labels are 0 or 1.
  void add(std::span<const float> logits, std::span<const float> labels);

  /// The metrics of every rank's samples. All ranks call it, and it blocks the host.
  [[nodiscard]] Metrics over_all_ranks(Stream& stream, Communicator& world) const;

 private:
  struct Bin {
    std::int64_t key = 0;  ///< Ordered as the logits are.
    std::int64_t negatives = 0;
    std::int64_t positives = 0;
  };

  /// Leaves at most `most_bins_` bins, by ascending key.
  void compact();
  [[nodiscard]] Metrics metrics() const;

  std::int64_t most_bins_;
  std::int64_t dropped_bits_ = 0;
  std::vector<Bin> bins_;
  double loss_sum_ = 0;
};

}  // namespace shardsim
