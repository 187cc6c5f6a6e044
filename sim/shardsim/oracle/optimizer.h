#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/oracle/differences.h"
#include "shardsim/oracle/interval.h"

namespace shardsim::sim::oracle {

class OwnFormula;

enum class StateKind : std::uint8_t { None, PerRow, PerElement };

[[nodiscard]] StateKind momentum1_kind(OptimizerType type);
[[nodiscard]] StateKind exp_avg_sq_kind(OptimizerType type);

/// The oracle keeps a row of a shard as one list: weights, then momentum1, then exp_avg_sq.
struct RowShape {
  std::int64_t weights = 0;
  std::int64_t momentum1 = 0;
  std::int64_t exp_avg_sq = 0;

  [[nodiscard]] std::int64_t size() const { return weights + momentum1 + exp_avg_sq; }
};

[[nodiscard]] RowShape row_shape(OptimizerType type, std::int64_t width);

/// One training step of one table.
class OptimizerStep {
 public:
  /// `number` is Adam's t, from 1.
  OptimizerStep(const OptimizerConfig& config, std::int64_t number,
                const OwnFormula* own_formula = nullptr, Differences differences = {},
                Precision stored_as = Precision::Fp32);

  /// Updates `row`, which is laid out as RowShape says, in fp32.
  void apply(std::span<const Interval> gradient, std::span<Interval> row) const;

 private:
  /// What one of Adam's betas makes of this step.
  struct Decay {
    Interval share;       ///< 1 − β, of the new gradient.
    Interval correction;  ///< 1 − βᵗ.
  };

  [[nodiscard]] Decay decay_of(float beta) const;
  /// Updates the moments, and returns the direction.
  [[nodiscard]] std::vector<Interval> adam(std::span<const Interval> gradient,
                                           std::span<const Interval> w, std::span<Interval> m,
                                           std::span<Interval> v) const;

  OptimizerConfig config_;
  std::int64_t number_;
  const OwnFormula* own_formula_;  ///< Null unless it replaces this optimizer.
  Differences differences_;
  Precision stored_as_;
  Decay first_;
  Decay second_;
};

/// A user's statement of an optimizer, which stands in for one of the oracle's.
class OwnFormula {
 public:
  virtual ~OwnFormula() = default;

  [[nodiscard]] virtual bool replaces(OptimizerType type) const = 0;
  /// As OptimizerStep::apply.
  virtual void apply(const OptimizerConfig& config, std::int64_t number,
                     std::span<const Interval> gradient, std::span<Interval> row) const = 0;
};

}  // namespace shardsim::sim::oracle
