#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "shardsim/core/index.h"
#include "shardsim/device/device.h"
#include "shardsim/train/blas.h"

namespace shardsim::dense {

/// A row per sample, in memory that it does not own.
struct Matrix {
  float* values = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = columns;  ///< From one row to the next. 0 repeats the first row.

  [[nodiscard]] constexpr float* row(std::int64_t index) const { return values + index * stride; }
  [[nodiscard]] constexpr std::int64_t size() const { return rows * columns; }
  [[nodiscard]] Matrix part(Range kept) const {
    return {rows == 0 ? values : values + kept.begin, rows, kept.size(), stride};
  }
  /// Requires rows that lie end to end.
  [[nodiscard]] MatrixView view() const { return {values, rows, columns}; }
};

/// The kernels that one model's dense layers are made of. They all run on one stream, and their
/// operands are on its device. Only `copy` and the dot products take parts of a
/// matrix. The CPU forms sums in double precision and rounds them once (see `add_product` in
/// blas.h). A GPU multiplies matrices in fp32.
class Math {
 public:
  virtual ~Math() = default;

  /// Enqueues work whose `run` calls the functions below, and keeps this object alive.
  virtual void enqueue(Stream& stream, Work work) = 0;

  /// Takes back the memory of all matrices.
  virtual void begin_step() = 0;
  /// Uninitialised, and valid until the next `begin_step`.
  [[nodiscard]] virtual Matrix matrix(std::int64_t rows, std::int64_t columns) = 0;

  virtual void clear(Matrix matrix) = 0;
  virtual void clear(std::span<double> sums) = 0;
  /// to = factor × from.
  virtual void copy(Matrix from, Matrix to, float factor) = 0;
  virtual void add(Matrix terms, Matrix sums) = 0;
  /// Element by element.
  virtual void multiply(Matrix left, Matrix right, Matrix products) = 0;
  virtual void add_multiplied(Matrix left, Matrix right, Matrix sums) = 0;

  /// sums += left × right.
  virtual void add_product(MatrixView left, MatrixView right, Matrix sums) = 0;
  virtual void add_product(MatrixView left, MatrixView right, std::span<double> sums) = 0;
  virtual void add_rows(Matrix terms, std::span<double> sums) = 0;

  /// In place. NaN passes through, so that divergence shows in the loss.
  virtual void relu(Matrix values) = 0;
  virtual void relu_backward(Matrix output, Matrix gradient) = 0;

  /// Reads each row of `input` as vectors of `width`, and gives the dot products of the pairs
  /// (0, 1), (0, 2), …, (1, 2) and so on.
  virtual void dot_products(Matrix input, std::int64_t width, Matrix products) = 0;
  /// Adds the gradient of `input` to `sums`.
  virtual void dot_products_backward(Matrix input, std::int64_t width, Matrix gradient,
                                     Matrix sums) = 0;

  /// Sets `totals` to the sum of the binary cross-entropies, and the number of samples.
  virtual void loss(Matrix logits, const float* labels, double* totals) = 0;
  /// Of the mean loss over `totals[1]` samples.
  virtual void loss_backward(Matrix logits, const float* labels, const double* totals,
                             Matrix gradient) = 0;
  /// Adagrad, or SGD if `squares` is empty.
  virtual void update(std::span<const double> gradients, float rate, std::span<float> squares,
                      std::span<float> values) = 0;
};

inline constexpr float kAdagradEps = 1e-8F;

/// On OpenBLAS. Throws EnvironmentError if that is not installed.
[[nodiscard]] std::shared_ptr<Math> make_cpu_math();

}  // namespace shardsim::dense
