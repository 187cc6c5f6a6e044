#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/train/dense_layers.h"
#include "shardsim/train/dlrm_config.h"

namespace shardsim::dense {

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
