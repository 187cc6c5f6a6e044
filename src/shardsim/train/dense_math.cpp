#include "shardsim/train/dense_math.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "shardsim/train/metrics.h"

namespace shardsim::dense {
namespace {

std::span<float> all_of(Matrix matrix) { return {matrix.values, matrix.values + matrix.size()}; }

class CpuMath final : public Math {
 public:
  CpuMath() { load_blas(); }

  void enqueue(Stream& stream, Work work) override { stream.enqueue(std::move(work)); }

  void begin_step() override { used_count_ = 0; }

  Matrix matrix(std::int64_t rows, std::int64_t columns) override {
    if (used_count_ == memory_.size()) memory_.emplace_back();
    std::vector<float>& values = memory_[used_count_++];
    values.resize(rows * columns);
    return {values.data(), rows, columns};
  }

  void clear(Matrix matrix) override { std::ranges::fill(all_of(matrix), 0.0F); }
  void clear(std::span<double> sums) override { std::ranges::fill(sums, 0.0); }

  void copy(Matrix from, Matrix to, float factor) override {
    for (std::int64_t row = 0; row < to.rows; ++row) {
      std::transform(from.row(row), from.row(row) + to.columns, to.row(row),
                     [factor](float value) { return value * factor; });
    }
  }

  void add(Matrix terms, Matrix sums) override {
    for (std::int64_t i = 0; i < sums.size(); ++i) sums.values[i] += terms.values[i];
  }

  void multiply(Matrix left, Matrix right, Matrix products) override {
    for (std::int64_t i = 0; i < products.size(); ++i) {
      products.values[i] = left.values[i] * right.values[i];
    }
  }

  void add_multiplied(Matrix left, Matrix right, Matrix sums) override {
    for (std::int64_t i = 0; i < sums.size(); ++i) {
      sums.values[i] += left.values[i] * right.values[i];
    }
  }

  void add_product(MatrixView left, MatrixView right, Matrix sums) override {
    shardsim::add_product(left, right, all_of(sums));
  }

  void add_product(MatrixView left, MatrixView right, std::span<double> sums) override {
    shardsim::add_product(left, right, sums);
  }

  void add_rows(Matrix terms, std::span<double> sums) override {
    const std::vector<float> ones(terms.rows, 1);
    shardsim::add_product({ones.data(), 1, terms.rows}, terms.view(), sums);
  }

  void relu(Matrix values) override {
    for (float& value : all_of(values)) value = value < 0 ? 0 : value;
  }

  void relu_backward(Matrix output, Matrix gradient) override {
    for (std::int64_t i = 0; i < gradient.size(); ++i) {
      gradient.values[i] = output.values[i] > 0 ? gradient.values[i] : 0;
    }
  }

  // With a sample's vectors as the rows of X, the products are the upper triangle of X Xᵀ.
  void dot_products(Matrix input, std::int64_t width, Matrix products) override {
    const std::int64_t count = input.columns / width;
    const Matrix square = matrix(count, count);
    for (std::int64_t sample = 0; sample < input.rows; ++sample) {
      const MatrixView vectors{input.row(sample), count, width};
      clear(square);
      add_product(vectors, vectors.transposed(), square);
      float* next = products.row(sample);
      for (std::int64_t i = 0; i < count; ++i) {
        next = std::copy(square.row(i) + i + 1, square.row(i) + count, next);
      }
    }
  }

  // With the gradients mirrored into a symmetric G whose diagonal is 0, the gradient of X is G X.
  void dot_products_backward(Matrix input, std::int64_t width, Matrix gradient,
                             Matrix sums) override {
    const std::int64_t count = input.columns / width;
    const Matrix mirrored = matrix(count, count);
    clear(mirrored);
    for (std::int64_t sample = 0; sample < input.rows; ++sample) {
      const float* next = gradient.row(sample);
      for (std::int64_t i = 0; i < count; ++i) {
        for (std::int64_t j = i + 1; j < count; ++j) {
          mirrored.row(i)[j] = mirrored.row(j)[i] = *next++;
        }
      }
      add_product(mirrored.view(), {input.row(sample), count, width},
                  Matrix{sums.row(sample), count, width});
    }
  }

  void loss(Matrix logits, const float* labels, double* totals) override {
    totals[0] = 0;
    totals[1] = static_cast<double>(logits.rows);
    for (std::int64_t i = 0; i < logits.rows; ++i) {
      totals[0] += log_loss(logits.values[i], labels[i]);
    }
  }

  void loss_backward(Matrix logits, const float* labels, const double* totals,
                     Matrix gradient) override {
    for (std::int64_t i = 0; i < logits.rows; ++i) {
      const double probability = 1 / (1 + std::exp(-static_cast<double>(logits.values[i])));
      gradient.values[i] = static_cast<float>((probability - labels[i]) / totals[1]);
    }
  }

  void update(std::span<const double> gradients, float rate, std::span<float> squares,
              std::span<float> values) override {
    for (std::size_t i = 0; i < values.size(); ++i) {
      auto change = static_cast<float>(gradients[i]);
      if (!squares.empty()) {
        squares[i] += change * change;
        change /= std::sqrt(squares[i]) + kAdagradEps;
      }
      values[i] -= rate * change;
    }
  }

 private:
  std::vector<std::vector<float>> memory_;
  std::size_t used_count_ = 0;
};

}  // namespace

std::shared_ptr<Math> make_cpu_math() { return std::make_shared<CpuMath>(); }

}  // namespace shardsim::dense
