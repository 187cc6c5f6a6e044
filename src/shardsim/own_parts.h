#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "shardsim/core/config.h"
#include "shardsim/plan/split_rule.h"

// Public: the parts of the library that a program can replace. Simulated ranks share one object of
// each, so none may keep state between calls.
namespace shardsim {

/// Bags of one feature that read one shard. A sequence lookup has a bag for each id.
struct Bags {
  std::int64_t count = 0;
  std::int64_t width = 0;                 ///< Of a row, and of a bag's vector.
  std::span<const std::int64_t> offsets;  ///< Bag b has the ids from offsets[b] to offsets[b + 1].
  std::span<const std::int64_t> rows;     ///< Of each id, in the matrix that comes with the bags.
  std::span<const float> weights;         ///< Of each id; empty if all are 1.
};

/// The arithmetic of a lookup, on row-major fp32 matrices. The library gathers the rows that a
/// batch uses, whatever the table's storage and precision, and divides for a mean.
class BagKernel {
 public:
  virtual ~BagKernel() = default;

  /// Writes each bag's sum of weight × row into `outputs`, which is uninitialised.
  virtual void pool(const Bags& bags, std::span<const float> table, std::span<float> outputs) const;

  /// For each id, adds weight × its bag's gradient to its row of `table_gradients`.
  virtual void add_gradients(const Bags& bags, std::span<const float> output_gradients,
                             std::span<float> table_gradients) const;
};

/// One optimizer step of one row of a shard.
template <typename Number>
struct RowUpdate {
  const OptimizerConfig& config;     ///< With the learning rate of this step.
  std::int64_t step = 1;             ///< Counts the table's training steps from 1: Adam's t.
  std::span<const Number> gradient;  ///< Summed over the row's ids, and averaged over ranks.
  std::span<Number> weights;
  /// Zero at first. Each has a value per weight, one value or none, as `config.type` keeps it.
  std::span<Number> momentum1;
  std::span<Number> exp_avg_sq;
};

/// Trains the tables whose optimizer has the type that it `replaces`, and whose state it takes
/// over.
struct OwnOptimizer {
  OptimizerType replaces = OptimizerType::Sgd;
  std::function<void(const RowUpdate<float>&)> update;
};

/// What is left empty stays the library's.
struct OwnParts {
  std::shared_ptr<const SplitRule> split_rule;
  std::shared_ptr<const BagKernel> kernel;
  OwnOptimizer optimizer;
};

}  // namespace shardsim
