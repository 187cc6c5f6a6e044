#include "shardsim/train/staged_pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/comm/tensor_collectives.h"

namespace shardsim {
namespace {

// What a rank has for the next step.
constexpr std::int64_t kNoBatch = 0;
constexpr std::int64_t kTrainingBatch = 1;
constexpr std::int64_t kEvaluationBatch = 2;

Tensor<float> host_floats(const std::vector<float>& values, const char* label) {
  return values.empty() ? Tensor<float>() : Tensor<float>::on_host(values, label);
}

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

BatchQueue::BatchQueue(Device& device, Communicator& world, const std::string& name,
                       std::vector<Stage> stages, std::int64_t first_step)
    : control_stream_(device.create_stream(name + "control")),
      control_(duplicate(world, name + "control")),
      must_agree_(world.size() > 1 || !gpu_of(*control_stream_)),
      stages_(std::move(stages)),
      next_step_(first_step) {}

// A rank that stopped on its own would leave the others waiting in the next collective. So the
// ranks agree on each step, and one that has run out joins with an empty batch until all have.
bool BatchQueue::fetch(BatchIterator& batches) {
  if (batches.ended_on_all_ranks_) return false;
  const std::optional<Batch> batch = batches.next();
  const std::int64_t offer =
      batch ? (batch->training ? kTrainingBatch : kEvaluationBatch) : kNoBatch;
  Stream& stream = *control_stream_;
  const CollectiveName name{"next batch", next_step_};
  std::vector<std::int64_t> offers{offer};
  if (must_agree_) {
    offers =
        download(stream, all_gather(stream, *control_, name, upload(stream, offers, name.label)));
  }

  const auto trainer = std::ranges::find(offers, kTrainingBatch);
  const auto evaluator = std::ranges::find(offers, kEvaluationBatch);
  if (trainer == offers.end() && evaluator == offers.end()) {
    batches.ended_on_all_ranks_ = true;
    return false;
  }
  if (trainer != offers.end() && evaluator != offers.end()) {
    throw InputError(fmt::format("step {} trains on rank {} but evaluates on rank {}", next_step_,
                                 trainer - offers.begin(), evaluator - offers.begin()),
                     "Use one iterator for training and another for evaluation.");
  }

  DeviceBatch fetched{.step = {next_step_, trainer != offers.end(), next_step_}};
  ++next_step_;
  if (batch) {
    fetched.step.clock = batch->clock.value_or(fetched.step.clock);
    fetched.features = KeyedJaggedTensor::on_host(batch->features);
    fetched.dense = host_floats(batch->dense, "dense features");
    fetched.labels = host_floats(batch->labels, "labels");
  }
  slots_.push_back({.batch = {.batch = std::move(fetched)}});
  return true;
}

bool BatchQueue::advance(BatchIterator* batches, std::size_t position, std::size_t stage_count) {
  while (slots_.size() <= position) {
    if (batches == nullptr || !fetch(*batches)) return false;
  }
  Slot& slot = slots_[position];
  for (; slot.stages_done < stage_count; ++slot.stages_done) {
    const Stage& stage = stages_[slot.stages_done];
    if (slot.stages_done > 0 && stages_[slot.stages_done - 1].stream != stage.stream) {
      stage.stream->wait(slot.ready, stage.wait_label);
      slot.batch.batch.record_stream(*stage.stream);
      slot.batch.embeddings.values.record_stream(*stage.stream);
    }
    stage.run(*stage.stream, slot.batch);
    slot.ready = stage.stream->record();
  }
  return true;
}

InFlightBatch BatchQueue::pop() {
  SHARDSIM_ASSERT(!slots_.empty() && slots_.front().stages_done == stages_.size());
  Slot slot = std::move(slots_.front());
  slots_.pop_front();
  // Nothing else stops the host from enqueuing a whole epoch, with all its memory, ahead of the
  // device.
  constexpr std::size_t kMaxUnfinishedSteps = 2;
  popped_.push_back(slot.ready);
  if (popped_.size() > kMaxUnfinishedSteps) {
    stages_.back().stream->synchronize(popped_.front());
    popped_.pop_front();
  }
  return std::move(slot.batch);
}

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
