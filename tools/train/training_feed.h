#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "shardsim/train/batch.h"
#include "tools/train/training_job.h"

namespace shardsim::sim {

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
