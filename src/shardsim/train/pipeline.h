#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "shardsim/embedding/embeddings.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/train/batch.h"
#include "shardsim/train/pipeline_type.h"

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

struct PipelineOptions {
  PipelineType type = PipelineType::None;
  std::int64_t first_step = 0;
  std::int64_t start_batch = 0;  ///< `SemiSync` looks ahead from this step on.
  std::string stream_prefix;     ///< For the names of the pipeline's streams.
};

/// Takes batches through embeddings and a model.
class TrainPipeline {
 public:
  virtual ~TrainPipeline() = default;

  /// Enqueues the rest of the oldest batch's step, and returns which step that is; nothing once
  /// every rank's iterator has ended and the queue has drained.
  ///
  /// Any call may bring another iterator. Batches already queued still run first, once each and in
  /// their own mode. A rank whose iterator ends early goes on with empty batches.
  [[nodiscard]] virtual std::optional<StepInfo> progress(BatchIterator& batches) = 0;
};

/// `main` is the stream that `embeddings` was made on. All the arguments outlive the pipeline.
[[nodiscard]] std::unique_ptr<TrainPipeline> make_pipeline(const PipelineOptions& options,
                                                           Device& device, Stream& main,
                                                           Communicator& world,
                                                           ShardedEmbeddings& embeddings,
                                                           DenseModel& model);

}  // namespace shardsim
