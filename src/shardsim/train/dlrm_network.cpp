#include "shardsim/train/dlrm_network.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/lookup.h"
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

constexpr std::int64_t kDefaultBottomWidth = 64;
constexpr std::int64_t kMostParameters = std::int64_t{1} << 28;

void check_tables(const DlrmConfig& config, const std::vector<TableConfig>& tables) {
  if (tables.empty()) throw ConfigError("tables", "a DLRM needs a table", "Add one.");
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (tables[i].pooling == Pooling::None) {
      throw ConfigError(fmt::format("tables[{}].pooling", i),
                        "a DLRM takes one vector per sample, but this table gives one per id",
                        R"(Set pooling to "sum" or "mean".)");
    }
    if (config.type == DlrmType::Dlrm && tables[i].embedding_dim != tables[0].embedding_dim) {
      throw ConfigError(
          fmt::format("tables[{}].embedding_dim", i),
          fmt::format("dot products need equal widths, but this table is {} wide and the first {}",
                      tables[i].embedding_dim, tables[0].embedding_dim),
          R"(Give all tables one embedding_dim, or set model.type to "dlrm_v2".)");
    }
  }
}

void check_layers(const DlrmConfig& config, std::int64_t vector_width, bool has_bottom) {
  const std::vector<std::int64_t>& over = config.over_arch_layer_sizes;
  const std::vector<std::int64_t>& bottom = config.dense_arch_layer_sizes;
  const auto require_positive = [](const char* key, const std::vector<std::int64_t>& sizes) {
    if (std::ranges::all_of(sizes, [](std::int64_t size) { return size > 0; })) return;
    throw ConfigError(key, fmt::format("{} must be positive", key), "Use sizes of 1 or more.");
  };
  require_positive("model.over_arch_layer_sizes", over);
  require_positive("model.dense_arch_layer_sizes", bottom);
  require_positive("model.dcn_num_layers", {config.dcn_num_layers});
  require_positive("model.dcn_low_rank_dim", {config.dcn_low_rank_dim});
  if (over.empty() || over.back() != 1) {
    throw ConfigError("model.over_arch_layer_sizes",
                      "the last layer gives the logit, so its size must be 1",
                      "End over_arch_layer_sizes with 1, as in [64, 1].");
  }
  if (config.type == DlrmType::Dlrm && has_bottom && !bottom.empty() &&
      bottom.back() != vector_width) {
    throw ConfigError(
        "model.dense_arch_layer_sizes",
        fmt::format("the last dense layer is {} wide, but is multiplied with embeddings {} wide",
                    bottom.back(), vector_width),
        fmt::format("End dense_arch_layer_sizes with {}.", vector_width));
  }
}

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

DlrmNetwork::DlrmNetwork(const DlrmConfig& config, const std::vector<TableConfig>& tables,
                         std::int64_t dense_count)
    : dense_count_(dense_count) {
  check_tables(config, tables);
  const std::int64_t vector_width = tables.front().embedding_dim;
  check_layers(config, vector_width, dense_count > 0);
  for (const Lookup& lookup : lookups_of(tables)) {
    embedding_width_ += tables[lookup.table].embedding_dim;
  }
  if (dense_count > 0) {
    std::vector<std::int64_t> sizes = config.dense_arch_layer_sizes;
    if (sizes.empty()) sizes = {kDefaultBottomWidth, vector_width};
    bottom_width_ = add_perceptrons(bottom_, "dense_arch.model", dense_count, sizes);
  }
  const std::span<const std::int64_t> over = config.over_arch_layer_sizes;
  std::int64_t width = add_interaction(config, vector_width);
  width = add_perceptrons(top_, "over_arch.model.0", width, over.first(over.size() - 1));
  top_.push_back(make_linear(parameters_, "over_arch.model.1", width, 1));
  if (parameters_.value_count() > kMostParameters) {
    throw ConfigError("model",
                      fmt::format("the dense layers would have {} parameters; the limit is {}",
                                  parameters_.value_count(), kMostParameters),
                      "Make the layers narrower.");
  }
}

std::int64_t DlrmNetwork::add_perceptrons(Layers& layers, const char* name, std::int64_t width,
                                          std::span<const std::int64_t> sizes) {
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::string key = fmt::format("{}._mlp.{}._linear", name, i);
    layers.push_back(make_linear(parameters_, key, width, sizes[i]));
    layers.push_back(make_relu());
    width = sizes[i];
  }
  return width;
}

std::int64_t DlrmNetwork::add_interaction(const DlrmConfig& config, std::int64_t vector_width) {
  const std::int64_t width = bottom_width_ + embedding_width_;
  if (config.type == DlrmType::DlrmV2) {
    top_.push_back(make_cross_network(parameters_, "inter_arch.crossnet", width,
                                      config.dcn_low_rank_dim, config.dcn_num_layers));
    return width;
  }
  // Without a bottom to pass on, the products alone would be too little: two tables give just one.
  const std::int64_t kept_width = bottom_width_ > 0 ? bottom_width_ : width;
  top_.push_back(make_dot_interaction(vector_width, kept_width));
  const std::int64_t count = width / vector_width;
  return kept_width + count * (count - 1) / 2;
}

Matrix DlrmNetwork::forward(const Pass& pass, std::span<float> features,
                            std::span<float> embeddings) {
  const std::int64_t samples = count_of(embeddings) / embedding_width_;
  require_size("dense features", count_of(features), samples * dense_count_);
  pass.math.begin_step();
  Matrix values = copy_of(pass.math, {features.data(), samples, dense_count_});
  for (const auto& layer : bottom_) values = layer->forward(pass, values);
  values = side_by_side(pass.math, values, {embeddings.data(), samples, embedding_width_});
  for (const auto& layer : top_) values = layer->forward(pass, values);
  return values;
}

Matrix DlrmNetwork::backward(const Pass& pass, Matrix logit_gradients) {
  const auto back_through = [&](const Layers& layers, Matrix gradient) {
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      gradient = (*layer)->backward(pass, gradient);
    }
    return gradient;
  };
  const Matrix joined = back_through(top_, logit_gradients);
  back_through(bottom_, copy_of(pass.math, joined.part({0, bottom_width_})));
  return joined.part({bottom_width_, joined.columns});
}

}  // namespace shardsim::dense
