#pragma once

#include <cstdint>
#include <span>

#include "shardsim/core/config.h"
#include "shardsim/core/random.h"

namespace shardsim {

/// A table's first values: a function of the seed, the table's name, and the global row and column.
/// Every plan therefore starts from the same table, and a row can be made when it is first used.
class InitialWeights {
 public:
  InitialWeights(const EmbeddingsConfig& config, const TableConfig& table);

  /// Writes consecutive columns of `row`. An fp16 table gets values that fp16 holds exactly.
  void fill(std::int64_t row, std::int64_t first_column, std::span<float> values) const;

 private:
  Random random_;
  bool dyadic_;
  bool fp16_;
  double min_;
  double max_;
};

}  // namespace shardsim
