#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/scenario/scenario.h"
#include "shardsim/train/batch.h"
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
[[nodiscard]] MemoryNeed memory_to_train(const TrainingJob& job, bool holds_tables);

/// One reading of the file: an epoch's training samples, shuffled, or the held-out ones in order.
struct DataPass {
  std::int64_t epoch = 1;
  bool training = true;

  friend bool operator==(DataPass, DataPass) = default;
};

/// Splits a pass's samples consecutively, rank by rank and step by step. Their order does not
/// depend on the world.
class TrainingFeed {
 public:
  /// Keeps the batches of the `served` ranks: all of them where they share a thread, or else the
  /// process's own. `job` must outlive it.
  TrainingFeed(const TrainingJob& job, Range served);
  ~TrainingFeed();

  /// The rank's next batch, which may be empty. Every served rank must reach the end of a pass
  /// before any starts another.
  [[nodiscard]] std::optional<Batch> next(Rank rank, DataPass pass);

 private:
  class Samples;

  void load_step();

  const TrainingJob* job_;
  Range served_;
  DataPass pass_;
  std::unique_ptr<Samples> samples_;
  std::vector<std::deque<Batch>> waiting_;  ///< By served rank.
};

}  // namespace shardsim::sim
