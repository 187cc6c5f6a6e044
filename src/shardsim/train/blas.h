#pragma once

#include <cstdint>
#include <span>

namespace shardsim {

/// A row-major matrix, or the transpose of one.
struct MatrixView {
  const float* values = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  bool is_transposed = false;

  [[nodiscard]] MatrixView transposed() const { return {values, columns, rows, !is_transposed}; }
};

/// Loads OpenBLAS, once, and holds it to one thread for the whole process so that results repeat.
/// Throws EnvironmentError if it is not installed.
void load_blas();

/// sums += left × right, in double precision. A product of two floats is exact there, so a sum that
/// is then rounded to float almost never depends on the order of its terms, which changes with the
/// chip and with how samples are split over ranks.
void add_product(MatrixView left, MatrixView right, std::span<double> sums);
void add_product(MatrixView left, MatrixView right, std::span<float> sums);

}  // namespace shardsim
