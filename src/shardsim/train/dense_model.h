#pragma once

#include "shardsim/embedding/embeddings.h"
#include "shardsim/train/batch.h"

namespace shardsim {

/// Whatever comes after the embeddings. A pipeline calls `forward` for each batch in order and,
/// for a training batch, `backward` before the next `forward`. A batch may have no samples.
class DenseModel {
 public:
  virtual ~DenseModel() = default;

  virtual void forward(Stream& stream, const DeviceBatch& batch, const Embeddings& embeddings) = 0;
  /// Updates the model's own parameters, and returns the gradient of `embeddings.values`.
  [[nodiscard]] virtual Tensor<float> backward(Stream& stream, const DeviceBatch& batch,
                                               const Embeddings& embeddings) = 0;
};

}  // namespace shardsim
