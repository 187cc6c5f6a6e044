#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"
#include "shardsim/train/dense_math.h"
#include "shardsim/train/dlrm_config.h"

namespace shardsim::dense {

// A DLRM's layers, which know nothing of devices, streams or ranks.

[[nodiscard]] Matrix side_by_side(Math& math, Matrix left, Matrix right);
/// With its rows end to end.
[[nodiscard]] Matrix copy_of(Math& math, Matrix matrix);

/// A matrix or a vector within the flat array of all parameters, or of their gradients.
struct Parameter {
  std::string name;
  std::vector<std::int64_t> shape;
  Range place;
  double initial_bound = 0;  ///< It starts uniform in ± this.
};

/// Lays parameters end to end.
class ParameterList {
 public:
  Parameter add(std::string name, std::vector<std::int64_t> shape, double initial_bound);

  [[nodiscard]] const std::vector<Parameter>& all() const { return parameters_; }
  [[nodiscard]] std::int64_t value_count() const {
    return parameters_.empty() ? 0 : parameters_.back().place.end;
  }
  [[nodiscard]] std::vector<float> initial_values(std::uint64_t seed) const;

 private:
  std::vector<Parameter> parameters_;
};

/// What a pass through the layers works with.
struct Pass {
  Math& math;
  std::span<float> parameters;
  std::span<double> parameter_gradients;  ///< Empty in a forward pass.
};

/// A layer keeps what its `backward` needs of the last `forward`. Only a ReLU overwrites its input;
/// any layer may overwrite the gradient that it is given.
class Layer {
 public:
  virtual ~Layer() = default;

  [[nodiscard]] virtual Matrix forward(const Pass& pass, Matrix input) = 0;
  /// Takes the output's gradient, adds to the parameters' gradients, and returns the input's.
  [[nodiscard]] virtual Matrix backward(const Pass& pass, Matrix gradient) = 0;
};

/// x Wᵀ + b, with the parameters `name`.weight and `name`.bias.
[[nodiscard]] std::unique_ptr<Layer> make_linear(ParameterList& parameters, const std::string& name,
                                                 std::int64_t input_width,
                                                 std::int64_t output_width);

[[nodiscard]] std::unique_ptr<Layer> make_relu();

/// Reads a row as vectors of `vector_width`. Gives its first `kept_width` values, and then the dot
/// products of the pairs (0, 1), (0, 2), …, (1, 2) and so on.
[[nodiscard]] std::unique_ptr<Layer> make_dot_interaction(std::int64_t vector_width,
                                                          std::int64_t kept_width);

/// x ← x₀ ⊙ (W V x + b) + x, `layer_count` times, with the parameters `name`.W_kernels.i,
/// `name`.V_kernels.i and `name`.bias.i.
[[nodiscard]] std::unique_ptr<Layer> make_cross_network(ParameterList& parameters,
                                                        const std::string& name, std::int64_t width,
                                                        std::int64_t low_rank,
                                                        std::int64_t layer_count);

/// A DLRM's layers, from dense features and pooled embeddings to one logit per sample.
class DlrmNetwork {
 public:
  /// Throws ConfigError if the layers do not fit the tables. It allocates no parameters.
  DlrmNetwork(const DlrmConfig& config, const std::vector<TableConfig>& tables,
              std::int64_t dense_count);

  [[nodiscard]] const ParameterList& parameters() const { return parameters_; }
  [[nodiscard]] std::int64_t dense_count() const { return dense_count_; }
  /// Of all the lookups side by side.
  [[nodiscard]] std::int64_t embedding_width() const { return embedding_width_; }

  /// Gives a column of logits. The matrices of a pass last until the next `forward`.
  [[nodiscard]] Matrix forward(const Pass& pass, std::span<float> features,
                               std::span<float> embeddings);
  /// Adds to the parameters' gradients, and returns the gradient of the last `forward`'s
  /// embeddings, as part of a wider matrix.
  [[nodiscard]] Matrix backward(const Pass& pass, Matrix logit_gradients);

 private:
  using Layers = std::vector<std::unique_ptr<Layer>>;

  /// Appends a linear layer and a ReLU for each size, and returns the last width.
  std::int64_t add_perceptrons(Layers& layers, const char* name, std::int64_t width,
                               std::span<const std::int64_t> sizes);
  /// Returns the width of its output.
  std::int64_t add_interaction(const DlrmConfig& config, std::int64_t vector_width);

  ParameterList parameters_;
  Layers bottom_;
  Layers top_;  ///< The interaction, and all above it.
  std::int64_t dense_count_;
  std::int64_t bottom_width_ = 0;
  std::int64_t embedding_width_ = 0;
};

}  // namespace shardsim::dense
