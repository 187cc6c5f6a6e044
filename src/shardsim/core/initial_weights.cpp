#include "shardsim/core/initial_weights.h"

#include <cmath>

#include "shardsim/core/hash.h"

namespace shardsim {
namespace {

float default_weight_bound(const TableConfig& table) {
  return static_cast<float>(std::sqrt(1.0 / static_cast<double>(table.num_embeddings)));
}

}  // namespace

InitialWeights::InitialWeights(const EmbeddingsConfig& config, const TableConfig& table)
    : random_(Random(config.seed).at(Purpose::InitialWeights).at(hash_text(table.name))),
      dyadic_(config.dyadic_weights),
      fp16_(table.data_type == Precision::Fp16),
      min_(table.weight_init_min.value_or(-default_weight_bound(table))),
      max_(table.weight_init_max.value_or(default_weight_bound(table))) {}

void InitialWeights::fill(std::int64_t row, std::int64_t first_column,
                          std::span<float> values) const {
  const Random draws = draws_of(row);
  std::int64_t column = first_column;
  for (float& value : values) value = value_at(draws, column++);
}

}  // namespace shardsim
