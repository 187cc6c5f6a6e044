#pragma once

#include <cstdint>
#include <span>

#include "shardsim/core/config.h"
#include "shardsim/oracle/interval.h"

namespace shardsim::sim::oracle {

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
