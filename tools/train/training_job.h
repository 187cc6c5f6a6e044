#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/scenario/scenario.h"
#include "shardsim/verify/memory_need.h"

namespace shardsim::sim {

/// A scenario that is fit to train, and what its data file holds.
struct TrainingJob {
  Scenario scenario;
  EmbeddingsConfig embeddings;
  DlrmConfig model;
  std::int64_t dense_count = 0;
  std::int64_t training_samples = 0;
  std::int64_t held_out_samples = 0;
  std::int64_t global_batch_size = 0;
  DataSummary data;
  std::vector<std::string> warnings;

  /// Whether the sample with this number in the file is kept for evaluation.
  [[nodiscard]] bool holds_out(std::int64_t sample) const;
  [[nodiscard]] bool trains() const { return scenario.pipeline != PipelineType::Eval; }
};

/// Reads the whole file once, so that a bad line shows before any training. Throws InputError, with
/// the file and line, for anything that cannot be trained. `on_reading` sees the job before the
/// first sample is counted, and often after.
[[nodiscard]] TrainingJob make_training_job(
    Scenario scenario, const std::function<void(const TrainingJob&)>& on_reading = {});

/// Batches count only as far as the job's samples have been counted.
[[nodiscard]] MemoryNeed memory_to_train(const TrainingJob& job);

}  // namespace shardsim::sim
