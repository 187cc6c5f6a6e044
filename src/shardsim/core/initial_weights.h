#pragma once

#include <cstdint>
#include <span>

#include "shardsim/core/config.h"
#include "shardsim/core/half.h"
#include "shardsim/core/random.h"

namespace shardsim {

/// A table's initial weights: a function of the seed, the table's name, and the global row and
/// column. Every plan therefore starts from the same table, and a row can be made when it is first
/// used.
class InitialWeights {
 public:
  InitialWeights(const EmbeddingsConfig& config, const TableConfig& table);

  /// What `value_at` takes for a global row.
  [[nodiscard]] constexpr Random draws_of(std::int64_t row) const { return random_.at(row); }
  [[nodiscard]] constexpr float value_at(Random row_draws, std::int64_t column) const {
    const Random draw = row_draws.at(column);
    const float value = dyadic_ ? static_cast<float>(draw.below(33) - 16) / 16
                                : static_cast<float>(min_ + (max_ - min_) * draw.unit());
    return fp16_ ? from_fp16(to_fp16(value)) : value;
  }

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
