#include "shardsim/train/staged_pipeline.h"

#include <utility>

namespace shardsim {
namespace {

std::vector<std::unique_ptr<Stream>> streams_for(Device& device,
                                                 const std::vector<PipelineStage>& stages) {
  std::vector<std::unique_ptr<Stream>> streams;
  streams.reserve(stages.size());
  for (const PipelineStage& stage : stages) streams.push_back(device.create_stream(stage.name));
  return streams;
}

std::vector<BatchQueue::Stage> with_hand_over(const std::vector<PipelineStage>& stages,
                                              const std::vector<std::unique_ptr<Stream>>& streams,
                                              Stream& main) {
  std::vector<BatchQueue::Stage> queued;
  queued.reserve(stages.size());
  for (std::size_t i = 0; i < stages.size(); ++i) {
    queued.push_back({streams[i].get(), "stage waits for the one before", stages[i].run});
  }
  queued.push_back({&main, "main waits for the last stage", [](Stream&, InFlightBatch&) {}});
  return queued;
}

}  // namespace

StagedPipeline::StagedPipeline(Device& device, Stream& main, Communicator& world,
                               const std::vector<PipelineStage>& stages, std::int64_t first_step)
    : streams_(streams_for(device, stages)),
      queue_(device, world, "", with_hand_over(stages, streams_, main), first_step) {}

std::optional<InFlightBatch> StagedPipeline::progress(BatchIterator& batches) {
  if (flushing_ && !queue_.advance(nullptr, 0, 0)) {
    flushing_ = false;
    if (const auto on_flush_end = std::exchange(on_flush_end_, nullptr)) on_flush_end();
  }
  BatchIterator* source = flushing_ ? nullptr : &batches;
  const std::size_t stage_count = streams_.size();
  if (!queue_.advance(source, 0, stage_count + 1)) return std::nullopt;
  for (std::size_t position = 1; position < stage_count; ++position) {
    queue_.advance(source, position, stage_count - position);
  }
  return queue_.pop();
}

void StagedPipeline::set_flush(std::function<void()> on_flush_end) {
  flushing_ = true;
  on_flush_end_ = std::move(on_flush_end);
}

}  // namespace shardsim
