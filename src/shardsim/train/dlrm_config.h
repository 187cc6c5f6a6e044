#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/names.h"

namespace shardsim {

/// `Dlrm` interacts features by dot products, `DlrmV2` by a low-rank cross network.
enum class DlrmType : std::uint8_t { Dlrm, DlrmV2 };

enum class DenseOptimizerType : std::uint8_t { Sgd, Adagrad };

/// The dense layers around the embeddings, and how they train.
struct DlrmConfig {
  DlrmType type = DlrmType::Dlrm;
  /// The layers over the dense features. Empty: 64, then the width of the embeddings.
  std::vector<std::int64_t> dense_arch_layer_sizes;
  std::vector<std::int64_t> over_arch_layer_sizes = {64, 1};
  std::int64_t dcn_num_layers = 3;
  std::int64_t dcn_low_rank_dim = 32;
  DenseOptimizerType optimizer = DenseOptimizerType::Adagrad;
  float learning_rate = 0.01F;
  double holdout = 0.1;  ///< The fraction of samples kept for evaluation.
  /// How many training samples are held, to be drawn from at random. 1 keeps the file's order.
  std::int64_t shuffle_buffer = std::int64_t{1} << 18;
};

SHARDSIM_DECLARE_NAMES(DlrmType);
SHARDSIM_DECLARE_NAMES(DenseOptimizerType);

}  // namespace shardsim
