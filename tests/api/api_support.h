#pragma once

#include <gmock/gmock.h>

#include <numeric>
#include <string>
#include <vector>

#include "shardsim/embeddings.h"
#include "shardsim/gtest.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {

inline const std::string kMatrices = "tests/api/matrices/";

/// The shape of every matrix in kMatrices.
inline TableConfig seven_by_eight(ShardingType type = ShardingType::RowWise,
                                  const std::string& name = "t") {
  return {
      .name = name,
      .num_embeddings = 7,
      .embedding_dim = 8,
      .feature_names = {"id"},
      .sharding_type = type,
      .min_partition = type == ShardingType::ColumnWise || type == ShardingType::GridShard ? 4 : 0};
}

/// Their values.
inline std::vector<float> written_matrix() {
  std::vector<float> values(56);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = (static_cast<float>(i) - 20) / 4;
  return values;
}

/// A bag for each of the first rows.
inline JaggedBatch each_row(std::int64_t row_count = 7) {
  JaggedBatch batch{.keys = {"id"},
                    .stride = row_count,
                    .stride_per_key = {row_count},
                    .lengths = std::vector<std::int32_t>(row_count, 1),
                    .values = std::vector<std::int64_t>(row_count)};
  std::iota(batch.values.begin(), batch.values.end(), 0);
  return batch;
}

inline std::vector<float> rows_of(EmbeddingCollection& tables, std::size_t output = 0) {
  return tables.forward(each_row(), false).at(output).values;
}

/// One step in which every element of every row has a gradient of 1.
inline void train_each_row(EmbeddingCollection& tables) {
  std::vector<Vectors> gradients = tables.forward(each_row());
  for (Vectors& gradient : gradients) gradient.values.assign(gradient.values.size(), 1);
  tables.backward(gradients);
}

inline std::vector<float> written_matrix_less(float amount) {
  std::vector<float> values = written_matrix();
  for (float& value : values) value -= amount;
  return values;
}

inline auto is_refused_with(const std::string& words) {
  return ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(words));
}

}  // namespace shardsim::test
