#include "shardsim/core/initial_weights.h"

#include <gtest/gtest.h>

#include <vector>

namespace shardsim {
namespace {

TEST(InitialWeights, a_row_is_filled_with_the_value_of_each_column_alone) {
  for (const Precision precision : {Precision::Fp32, Precision::Fp16}) {
    const InitialWeights weights(
        {}, {.name = "t", .num_embeddings = 77, .data_type = precision, .weight_init_max = 0.3F});
    for (std::int64_t width = 0; width < 70; ++width) {
      const std::int64_t row = width << 30U;
      const std::int64_t first_column = width % 5;
      std::vector<float> values(width + 1, 9);
      weights.fill(row, first_column, std::span(values).first(width));
      for (std::int64_t i = 0; i < width; ++i) {
        ASSERT_EQ(values[i], weights.value_at(weights.draws_of(row), first_column + i));
      }
      ASSERT_EQ(values.back(), 9);
    }
  }
}

}  // namespace
}  // namespace shardsim
