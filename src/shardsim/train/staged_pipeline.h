#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/embedding/embeddings.h"
#include "shardsim/train/batch.h"

namespace shardsim {

struct BatchContext;

/// A batch, and what the stages so far have made of it.
struct InFlightBatch {
  DeviceBatch batch;
  std::shared_ptr<BatchContext> context;
  Embeddings embeddings;
};

using StageFunction = std::function<void(Stream&, InFlightBatch&)>;

/// The batches in flight, each of which goes through the same stages in the same order. Every
/// pipeline is a pattern of calls to `advance`; filling and draining need no code of their own.
class BatchQueue {
 public:
  struct Stage {
    Stream* stream = nullptr;
    const char* wait_label = "";  ///< For the wait on the stage before, if its stream is another.
    StageFunction run;
  };

  BatchQueue(Device& device, Communicator& world, const std::string& name,
             std::vector<Stage> stages, std::int64_t first_step);

  /// Enqueues whatever the batch at `position` lacks of its first `stage_count` stages, fetching
  /// from `batches` (if not null) up to that position. False if there is no such batch.
  bool advance(BatchIterator* batches, std::size_t position, std::size_t stage_count);
  /// Takes out the first batch, which has been through every stage.
  InFlightBatch pop();

 private:
  struct Slot {
    InFlightBatch batch;
    std::size_t stages_done = 0;
    std::shared_ptr<Event> ready;
  };

  bool fetch(BatchIterator& batches);

  std::unique_ptr<Stream> control_stream_;
  std::unique_ptr<Communicator> control_;
  bool must_agree_;  ///< A lone rank spares itself the wait for its GPU.
  std::vector<Stage> stages_;
  std::int64_t next_step_;
  std::deque<Slot> slots_;
  std::deque<std::shared_ptr<Event>> popped_;
};

struct PipelineStage {
  std::string name;
  StageFunction run;
};

/// Runs the caller's own stages, each on its own stream and its own batch, and leaves the model to
/// the caller. A batch enters the first stage on the host. Results are the unpipelined ones as long
/// as no stage reads anything that is trained.
class StagedPipeline {
 public:
  StagedPipeline(Device& device, Stream& main, Communicator& world,
                 const std::vector<PipelineStage>& stages, std::int64_t first_step = 0);

  /// The next batch, through every stage and handed over to the main stream; nothing at the end.
  [[nodiscard]] std::optional<InFlightBatch> progress(BatchIterator& batches);

  /// Stops fetching until the queue is empty, calls `on_flush_end`, and then fills it again. All
  /// ranks ask at the same step.
  void set_flush(std::function<void()> on_flush_end);

 private:
  std::vector<std::unique_ptr<Stream>> streams_;
  BatchQueue queue_;
  bool flushing_ = false;
  std::function<void()> on_flush_end_;
};

}  // namespace shardsim
