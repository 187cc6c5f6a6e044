#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/core/config.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/train/dlrm_config.h"
#include "shardsim/train/pipeline.h"

namespace shardsim {

namespace dense {
class DlrmNetwork;
}

/// Part of a model's live state: work on the model's stream may read or overwrite `values`.
struct ModelTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  Tensor<float> values;  ///< Row-major.
};

/// What a forward pass leaves on the stream.
struct Predictions {
  Tensor<float> logits;  ///< Of this rank's samples.
  Tensor<float> labels;
  Tensor<double> totals;  ///< Over all ranks: the sum of the losses, and the number of samples.
};

/// Throws ConfigError unless the layers fit the tables and this many dense features.
void check_dlrm(const DlrmConfig& config, const std::vector<TableConfig>& tables,
                std::int64_t dense_count);

/// One rank's copy of a DLRM's dense layers. The loss is the binary cross-entropy,
/// averaged over the step's samples on all ranks, however they are spread. The copies stay
/// identical.
class Dlrm final : public DenseModel {
 public:
  /// Every rank of `world` makes one. All its work belongs on `stream`.
  Dlrm(const DlrmConfig& config, const EmbeddingsConfig& embeddings, std::int64_t dense_count,
       Communicator& world, Stream& stream, const Parts& parts = {});

  /// Needs a label for each sample, in evaluation too.
  void forward(Stream& stream, const DeviceBatch& batch, const Embeddings& embeddings) override;
  [[nodiscard]] Tensor<float> backward(Stream& stream, const DeviceBatch& batch,
                                       const Embeddings& embeddings) override;

  /// Of the last `forward`.
  [[nodiscard]] const Predictions& predictions() const { return predictions_; }
  /// Under the keys of TorchRec's DLRM and DLRM_DCN, such as "over_arch.model.1.weight".
  [[nodiscard]] std::vector<ModelTensor> parameters() const;
  /// Adagrad's squared gradients, under each parameter's key and ".sum". SGD has none.
  [[nodiscard]] std::vector<ModelTensor> optimizer_state() const;

 private:
  [[nodiscard]] std::vector<ModelTensor> named(const Tensor<float>& flat, const char* suffix) const;
  void update(Stream& stream, const Tensor<double>& gradients, std::int64_t step);

  DlrmConfig config_;
  std::shared_ptr<dense::DlrmNetwork> network_;
  std::shared_ptr<dense::Math> math_;
  std::unique_ptr<Communicator> ranks_;
  StateToken activations_;  ///< What `network_` and `math_` keep between the passes.
  Tensor<float> parameters_;
  Tensor<float> squared_gradients_;
  Predictions predictions_;
};

}  // namespace shardsim
