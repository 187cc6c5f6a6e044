#include "shardsim/train/dense_layers.h"

#include <fmt/core.h>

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

MatrixView matrix_of(const Parameter& parameter, const Pass& pass) {
  return {values_of(parameter, pass.parameters).data(), parameter.shape[0], parameter.shape[1]};
}

Matrix zeros(Math& math, std::int64_t rows, std::int64_t columns) {
  const Matrix matrix = math.matrix(rows, columns);
  math.clear(matrix);
  return matrix;
}

Matrix product_of(Math& math, MatrixView left, MatrixView right) {
  const Matrix product = zeros(math, left.rows, right.columns);
  math.add_product(left, right, product);
  return product;
}

// x Wᵀ + b.
struct Affine {
  Parameter weight;
  Parameter bias;

  [[nodiscard]] Matrix forward(const Pass& pass, Matrix input) const {
    const Matrix output = copy_of(
        pass.math, {values_of(bias, pass.parameters).data(), input.rows, bias.place.size(), 0});
    pass.math.add_product(input.view(), matrix_of(weight, pass).transposed(), output);
    return output;
  }

  [[nodiscard]] Matrix backward(const Pass& pass, Matrix input, Matrix gradient) const {
    pass.math.add_rows(gradient, values_of(bias, pass.parameter_gradients));
    pass.math.add_product(gradient.view().transposed(), input.view(),
                          values_of(weight, pass.parameter_gradients));
    return product_of(pass.math, gradient.view(), matrix_of(weight, pass));
  }
};

class Linear final : public Layer {
 public:
  explicit Linear(Affine affine) : affine_(std::move(affine)) {}

  Matrix forward(const Pass& pass, Matrix input) override {
    input_ = input;
    return affine_.forward(pass, input_);
  }

  Matrix backward(const Pass& pass, Matrix gradient) override {
    return affine_.backward(pass, input_, gradient);
  }

 private:
  Affine affine_;
  Matrix input_;
};

class Relu final : public Layer {
 public:
  Matrix forward(const Pass& pass, Matrix input) override {
    pass.math.relu(input);
    output_ = input;
    return output_;
  }

  Matrix backward(const Pass& pass, Matrix gradient) override {
    pass.math.relu_backward(output_, gradient);
    return gradient;
  }

 private:
  Matrix output_;
};

class DotInteraction final : public Layer {
 public:
  DotInteraction(std::int64_t vector_width, std::int64_t kept_width)
      : vector_width_(vector_width), kept_{0, kept_width} {}

  Matrix forward(const Pass& pass, Matrix input) override {
    input_ = input;
    const std::int64_t count = input.columns / vector_width_;
    const Matrix output = pass.math.matrix(input.rows, kept_.end + count * (count - 1) / 2);
    pass.math.copy(input.part(kept_), output.part(kept_), 1);
    pass.math.dot_products(input, vector_width_, output.part({kept_.end, output.columns}));
    return output;
  }

  Matrix backward(const Pass& pass, Matrix gradient) override {
    const Matrix result = zeros(pass.math, input_.rows, input_.columns);
    pass.math.copy(gradient.part(kept_), result.part(kept_), 1);
    pass.math.dot_products_backward(input_, vector_width_,
                                    gradient.part({kept_.end, gradient.columns}), result);
    return result;
  }

 private:
  std::int64_t vector_width_;
  Range kept_;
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

  Matrix forward(const Pass& pass, Matrix input) override {
    const Matrix first = input;
    for (Cross& cross : crosses_) {
      cross.input = input;
      cross.narrow = product_of(pass.math, input.view(), matrix_of(cross.down, pass).transposed());
      cross.gate = cross.up.forward(pass, cross.narrow);
      input = copy_of(pass.math, input);
      pass.math.add_multiplied(first, cross.gate, input);
    }
    return input;
  }

  Matrix backward(const Pass& pass, Matrix gradient) override {
    Math& math = pass.math;
    const Matrix first = crosses_.front().input;
    const Matrix of_first = zeros(math, gradient.rows, gradient.columns);
    const Matrix of_gate = math.matrix(gradient.rows, gradient.columns);
    for (auto cross = crosses_.rbegin(); cross != crosses_.rend(); ++cross) {
      math.add_multiplied(gradient, cross->gate, of_first);
      math.multiply(gradient, first, of_gate);
      const Matrix of_narrow = cross->up.backward(pass, cross->narrow, of_gate);
      math.add_product(of_narrow.view().transposed(), cross->input.view(),
                       values_of(cross->down, pass.parameter_gradients));
      math.add_product(of_narrow.view(), matrix_of(cross->down, pass), gradient);
    }
    math.add(of_first, gradient);
    return gradient;
  }

 private:
  std::vector<Cross> crosses_;
};

}  // namespace

Matrix side_by_side(Math& math, Matrix left, Matrix right) {
  SHARDSIM_ASSERT(left.rows == right.rows);
  const Matrix joined = math.matrix(left.rows, left.columns + right.columns);
  math.copy(left, joined.part({0, left.columns}), 1);
  math.copy(right, joined.part({left.columns, joined.columns}), 1);
  return joined;
}

Matrix copy_of(Math& math, Matrix matrix) {
  const Matrix copy = math.matrix(matrix.rows, matrix.columns);
  math.copy(matrix, copy, 1);
  return copy;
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
