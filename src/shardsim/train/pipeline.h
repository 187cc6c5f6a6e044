#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/train/batch.h"
#include "shardsim/train/dense_model.h"
#include "shardsim/train/pipeline_type.h"

namespace shardsim {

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
