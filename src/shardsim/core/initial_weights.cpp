#include "shardsim/core/initial_weights.h"

#include <cmath>

#include "shardsim/core/hash.h"

namespace shardsim {
namespace {

float default_weight_bound(const TableConfig& table) {
  return static_cast<float>(std::sqrt(1.0 / static_cast<double>(table.num_embeddings)));
}

#if defined(__x86_64__) && defined(__GNUC__)
#define SHARDSIM_WIDE_DRAWS

bool has_wide_multiplication() {
  static const bool has = __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has;
}

/// Fills whole groups of values, and returns how many. AVX-512 is the first set to multiply and
/// convert 64-bit lanes, so the compiler can vectorise the generator as it stands.
[[gnu::target("avx512f,avx512dq,avx512vl")]] std::size_t draw_wide(Random draws,
                                                                   std::int64_t first_column,
                                                                   double least, double range,
                                                                   std::span<float> values) {
  constexpr std::int64_t kGroup = 16;
  const std::int64_t count = count_of(values) / kGroup * kGroup;
  for (std::int64_t first = 0; first < count; first += kGroup) {
    float* const group = values.data() + first;
    for (std::int64_t i = 0; i < kGroup; ++i) {
      group[i] = static_cast<float>(least + range * draws.at(first_column + first + i).unit());
    }
  }
  return count;
}
#endif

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
#ifdef SHARDSIM_WIDE_DRAWS
  if (!dyadic_ && has_wide_multiplication()) {
    const std::size_t count = draw_wide(draws, column, min_, max_ - min_, values);
    if (fp16_) {
      for (float& value : values.first(count)) value = from_fp16(to_fp16(value));
    }
    values = values.subspan(count);
    column += static_cast<std::int64_t>(count);
  }
#endif
  for (float& value : values) value = value_at(draws, column++);
}

}  // namespace shardsim
