#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/core/random.h"
#include "shardsim/embedding/parts.h"

namespace shardsim::gpu_bench {

struct Sizes {
  std::int64_t tables;
  std::int64_t rows;   ///< Of each table.
  std::int64_t bags;   ///< Of each table, where a bag has kBagLength ids.
  std::int64_t calls;  ///< In a timed round.
  std::int64_t published_rows;
  std::int64_t published_ids;

  static constexpr std::int64_t kBagLength = 20;
  static constexpr std::int64_t kWidth = 128;

  [[nodiscard]] std::int64_t id_count() const { return tables * bags * kBagLength; }
  [[nodiscard]] std::int64_t vector_count() const { return 4 * tables * bags; }
};

struct Site {
  Stream& stream;
  const Parts& parts;
  Sizes sizes;
};

/// A kernel with its operands. Every sum is exact, so all devices must give the same result.
struct Workload {
  /// What one call has to read and write. A sort's passes and other scratch do not count.
  std::int64_t bytes = 0;
  std::function<void()> call;
  std::function<std::vector<double>()> result;
  /// The shape for PyTorch to run, as JSON.
  std::string embedding_bag = "null";
};

struct NamedWorkload {
  std::string name;
  std::function<Workload(const Site&)> make;
};

/// Uniform in [0, bound).
template <typename T>
std::vector<T> draws(std::int64_t count, std::int64_t bound) {
  std::vector<T> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(Random(1).at(i).below(bound));
  return values;
}

/// Row r has odds of about (r + 1)^-exponent, which makes hot rows. 0 is uniform.
inline std::int64_t draw_row(const Random& random, std::int64_t row_count, double exponent) {
  if (exponent == 0) return random.below(row_count);
  const double power = 1 - exponent;
  const double whole = std::pow(static_cast<double>(row_count + 1), power) - 1;
  const double place = std::pow(1 + random.unit() * whole, 1 / power) - 1;
  return std::min(static_cast<std::int64_t>(place), row_count - 1);
}

/// Small whole numbers.
inline Tensor<float> some_floats(const Site& site, std::int64_t count) {
  return upload(site.stream, draws<float>(count, 5), "floats");
}

template <typename T>
std::vector<double> as_doubles(const std::vector<T>& values) {
  return {values.begin(), values.end()};
}

template <typename T>
std::function<std::vector<double>()> reader_of(const Site& site, const Tensor<T>& tensor) {
  return [site, tensor] { return as_doubles(download(site.stream, tensor)); };
}

}  // namespace shardsim::gpu_bench
