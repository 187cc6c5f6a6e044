#include "shardsim/train/dense_layers.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/random.h"

namespace shardsim::dense {
namespace {

template <typename T>
std::span<T> values_of(const Parameter& parameter, std::span<T> all) {
  return all.subspan(parameter.place.begin, parameter.place.size());
}

MatrixView matrix_of(const Parameter& parameter, std::span<const float> all) {
  return {values_of(parameter, all).data(), parameter.shape[0], parameter.shape[1]};
}

Matrix product_of(MatrixView left, MatrixView right) {
  Matrix product(left.rows, right.columns);
  add_product(left, right, product.values);
  return product;
}

// x Wᵀ + b.
struct Affine {
  Parameter weight;
  Parameter bias;

  [[nodiscard]] Matrix forward(std::span<const float> parameters, const Matrix& input) const {
    Matrix output(input.rows, bias.place.size());
    for (std::int64_t row = 0; row < output.rows; ++row) {
      std::ranges::copy(values_of(bias, parameters), output.row(row));
    }
    add_product(input.view(), matrix_of(weight, parameters).transposed(), output.values);
    return output;
  }

  [[nodiscard]] Matrix backward(std::span<const float> parameters, const Matrix& input,
                                const Matrix& gradient, std::span<double> sums) const {
    const std::vector<float> ones(gradient.rows, 1);
    add_product({ones.data(), 1, gradient.rows}, gradient.view(), values_of(bias, sums));
    add_product(gradient.view().transposed(), input.view(), values_of(weight, sums));
    return product_of(gradient.view(), matrix_of(weight, parameters));
  }
};

class Linear final : public Layer {
 public:
  explicit Linear(Affine affine) : affine_(std::move(affine)) {}

  Matrix forward(std::span<const float> parameters, Matrix input) override {
    input_ = std::move(input);
    return affine_.forward(parameters, input_);
  }

  Matrix backward(std::span<const float> parameters, Matrix gradient,
                  std::span<double> parameter_gradients) override {
    return affine_.backward(parameters, input_, gradient, parameter_gradients);
  }

 private:
  Affine affine_;
  Matrix input_;
};

class Relu final : public Layer {
 public:
  Matrix forward(std::span<const float> /*parameters*/, Matrix input) override {
    // NaN passes through, so that divergence shows in the loss.
    for (float& value : input.values) value = value < 0 ? 0 : value;
    output_ = input.values;
    return input;
  }

  Matrix backward(std::span<const float> /*parameters*/, Matrix gradient,
                  std::span<double> /*parameter_gradients*/) override {
    for (std::size_t i = 0; i < output_.size(); ++i) {
      gradient.values[i] = output_[i] > 0 ? gradient.values[i] : 0;
    }
    return gradient;
  }

 private:
  std::vector<float> output_;
};

// With a sample's vectors as the rows of X, the products are the upper triangle of X Xᵀ. With their
// gradients mirrored into a symmetric G whose diagonal is 0, the gradient of X is G X.
class DotInteraction final : public Layer {
 public:
  DotInteraction(std::int64_t vector_width, std::int64_t kept_width)
      : vector_width_(vector_width), kept_width_(kept_width) {}

  Matrix forward(std::span<const float> /*parameters*/, Matrix input) override {
    input_ = std::move(input);
    const std::int64_t count = vector_count();
    Matrix output(input_.rows, kept_width_ + count * (count - 1) / 2);
    Matrix products(count, count);
    for (std::int64_t sample = 0; sample < input_.rows; ++sample) {
      std::ranges::fill(products.values, 0.0F);
      add_product(vectors_of(sample), vectors_of(sample).transposed(), products.values);
      float* next = std::copy_n(input_.row(sample), kept_width_, output.row(sample));
      for (std::int64_t i = 0; i < count; ++i) {
        next = std::copy(products.row(i) + i + 1, products.row(i) + count, next);
      }
    }
    return output;
  }

  Matrix backward(std::span<const float> /*parameters*/, Matrix gradient,
                  std::span<double> /*parameter_gradients*/) override {
    const std::int64_t count = vector_count();
    Matrix result(input_.rows, input_.columns);
    Matrix mirrored(count, count);
    for (std::int64_t sample = 0; sample < input_.rows; ++sample) {
      std::copy_n(gradient.row(sample), kept_width_, result.row(sample));
      const float* next = gradient.row(sample) + kept_width_;
      for (std::int64_t i = 0; i < count; ++i) {
        for (std::int64_t j = i + 1; j < count; ++j) {
          mirrored.row(i)[j] = mirrored.row(j)[i] = *next++;
        }
      }
      add_product(mirrored.view(), vectors_of(sample),
                  {result.row(sample), result.row(sample + 1)});
    }
    return result;
  }

 private:
  [[nodiscard]] std::int64_t vector_count() const { return input_.columns / vector_width_; }
  [[nodiscard]] MatrixView vectors_of(std::int64_t sample) const {
    return {input_.row(sample), vector_count(), vector_width_};
  }

  std::int64_t vector_width_;
  std::int64_t kept_width_;
  Matrix input_;
};

struct Cross {
  Parameter down;  // V.
  Affine up;       // W and b.
  Matrix input;    // x.
  Matrix narrow;   // V x.
  Matrix gate;     // W V x + b.
};

class CrossNetwork final : public Layer {
 public:
  explicit CrossNetwork(std::vector<Cross> crosses) : crosses_(std::move(crosses)) {}

  Matrix forward(std::span<const float> parameters, Matrix input) override {
    const std::vector<float>& first = crosses_.front().input.values;
    for (Cross& cross : crosses_) {
      cross.input = input;
      cross.narrow = product_of(input.view(), matrix_of(cross.down, parameters).transposed());
      cross.gate = cross.up.forward(parameters, cross.narrow);
      for (std::size_t i = 0; i < first.size(); ++i) {
        input.values[i] += first[i] * cross.gate.values[i];
      }
    }
    return input;
  }

  Matrix backward(std::span<const float> parameters, Matrix gradient,
                  std::span<double> parameter_gradients) override {
    const std::vector<float>& first = crosses_.front().input.values;
    std::vector<float> of_first(first.size());
    Matrix of_gate(gradient.rows, gradient.columns);
    for (auto cross = crosses_.rbegin(); cross != crosses_.rend(); ++cross) {
      for (std::size_t i = 0; i < first.size(); ++i) {
        of_first[i] += gradient.values[i] * cross->gate.values[i];
        of_gate.values[i] = gradient.values[i] * first[i];
      }
      const Matrix of_narrow =
          cross->up.backward(parameters, cross->narrow, of_gate, parameter_gradients);
      add_product(of_narrow.view().transposed(), cross->input.view(),
                  values_of(cross->down, parameter_gradients));
      add_product(of_narrow.view(), matrix_of(cross->down, parameters), gradient.values);
    }
    for (std::size_t i = 0; i < first.size(); ++i) gradient.values[i] += of_first[i];
    return gradient;
  }

 private:
  std::vector<Cross> crosses_;
};

}  // namespace

Matrix side_by_side(MatrixView left, MatrixView right) {
  SHARDSIM_ASSERT(left.rows == right.rows && !left.is_transposed && !right.is_transposed);
  Matrix joined(left.rows, left.columns + right.columns);
  for (std::int64_t row = 0; row < joined.rows; ++row) {
    float* rest = std::copy_n(left.values + row * left.columns, left.columns, joined.row(row));
    std::copy_n(right.values + row * right.columns, right.columns, rest);
  }
  return joined;
}

Matrix columns_of(const Matrix& matrix, Range columns) {
  Matrix part(matrix.rows, columns.size());
  for (std::int64_t row = 0; row < part.rows; ++row) {
    std::copy_n(matrix.row(row) + columns.begin, part.columns, part.row(row));
  }
  return part;
}

Parameter ParameterList::add(std::string name, std::vector<std::int64_t> shape,
                             double initial_bound) {
  std::int64_t size = 1;
  for (const std::int64_t extent : shape) size *= extent;
  const Range place{value_count(), value_count() + size};
  parameters_.push_back({std::move(name), std::move(shape), place, initial_bound});
  return parameters_.back();
}

std::vector<float> ParameterList::initial_values(std::uint64_t seed) const {
  std::vector<float> values;
  values.reserve(value_count());
  for (const Parameter& parameter : parameters_) {
    const Random random = Random(seed).at(Purpose::DenseWeights).at(hash_text(parameter.name));
    for (std::int64_t i = 0; i < parameter.place.size(); ++i) {
      values.push_back(static_cast<float>((2 * random.at(i).unit() - 1) * parameter.initial_bound));
    }
  }
  return values;
}

std::unique_ptr<Layer> make_linear(ParameterList& parameters, const std::string& name,
                                   std::int64_t input_width, std::int64_t output_width) {
  // As torch.nn.Linear starts.
  const double bound = 1 / std::sqrt(static_cast<double>(input_width));
  return std::make_unique<Linear>(
      Affine{parameters.add(name + ".weight", {output_width, input_width}, bound),
             parameters.add(name + ".bias", {output_width}, bound)});
}

std::unique_ptr<Layer> make_relu() { return std::make_unique<Relu>(); }

std::unique_ptr<Layer> make_dot_interaction(std::int64_t vector_width, std::int64_t kept_width) {
  return std::make_unique<DotInteraction>(vector_width, kept_width);
}

std::unique_ptr<Layer> make_cross_network(ParameterList& parameters, const std::string& name,
                                          std::int64_t width, std::int64_t low_rank,
                                          std::int64_t layer_count) {
  SHARDSIM_ASSERT(layer_count > 0);
  // Glorot's variance, 2 / (inputs + outputs).
  const double bound = std::sqrt(6 / static_cast<double>(width + low_rank));
  std::vector<Cross> crosses;
  for (std::int64_t i = 0; i < layer_count; ++i) {
    const auto key = [&](const char* part) { return fmt::format("{}.{}.{}", name, part, i); };
    crosses.push_back({.down = parameters.add(key("V_kernels"), {low_rank, width}, bound),
                       .up = {parameters.add(key("W_kernels"), {width, low_rank}, bound),
                              parameters.add(key("bias"), {width}, 0)}});
  }
  return std::make_unique<CrossNetwork>(std::move(crosses));
}

}  // namespace shardsim::dense
