#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/train/batch_queue.h"

namespace shardsim {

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
