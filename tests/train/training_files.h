#pragma once

#include <string>

#include "shardsim/core/random.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {

inline constexpr const char* kClicksScenario = R"(world_size = 3
batch_size = 16
optimizer = { type = "rowwise_adagrad", learning_rate = 0.2 }
data = { path = "clicks.csv" }
model = { over_arch_layer_sizes = [16, 1], holdout = 0.2 }
tables = [
  { name = "user", num_embeddings = 12, embedding_dim = 8, sharding_type = "row_wise" },
  { name = "item", num_embeddings = 10, embedding_dim = 8, sharding_type = "table_wise", ranks = [0] },
]
)";

/// A user clicks the items of their own parity, so neither id says anything alone.
inline std::string clicks_csv(int sample_count) {
  std::string text = "user,item,label\n";
  for (int sample = 0; sample < sample_count; ++sample) {
    const std::int64_t user = Random(1).at(sample).below(12);
    const std::int64_t item = Random(2).at(sample).below(10);
    text += std::to_string(user) + "," + std::to_string(item) +
            (user % 2 == item % 2 ? ",1\n" : ",0\n");
  }
  return text;
}

/// Writes the scenario and its data, and returns the scenario's path.
inline std::string write_clicks(const ScratchFolder& folder, const std::string& csv) {
  folder.write("clicks.csv", csv);
  return folder.write("clicks.toml", kClicksScenario);
}

}  // namespace shardsim::test
