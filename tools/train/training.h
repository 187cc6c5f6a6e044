#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/backend/backend.h"
#include "shardsim/comm/communicator.h"
#include "shardsim/core/observer.h"
#include "shardsim/embedding/gpu_fit.h"
#include "shardsim/os/file_system.h"
#include "shardsim/train/metrics.h"
#include "tools/train/training_job.h"

namespace shardsim {
class Dlrm;
class ShardedEmbeddings;
}  // namespace shardsim

namespace shardsim::sim {

class TrainingFeed;

/// Where training goes on from. Steps count training and evaluation batches alike.
struct TrainingPosition {
  std::int64_t epoch = 1;
  std::int64_t step = 0;
};

/// One rank's model while its pipeline is empty.
struct ModelAtRest {
  Communicator& world;
  Stream& stream;
  ShardedEmbeddings& embeddings;
  Dlrm& dense;
  TrainingPosition& next;
};

struct TrainingProgress {
  std::int64_t epoch = 0;
  std::int64_t samples = 0;          ///< Of the epoch so far, the held-out ones last.
  std::optional<double> train_loss;  ///< The epoch's mean so far.
};

/// One training step, over all ranks.
struct StepResult {
  std::int64_t step = 0;
  std::int64_t samples = 0;
  double loss_sum = 0;
  double seconds = 0;               ///< Since the step before it ended, or its epoch began.
  std::vector<RemapCounts> remaps;  ///< By table; zero without managed collision.
};

/// Adds each table's counts of a later step.
void add_later_counts(std::vector<RemapCounts>& sums, const std::vector<RemapCounts>& later);

struct EpochResult {
  std::int64_t epoch = 0;
  std::int64_t end_step = 0;  ///< The steps done, once it has been evaluated.
  std::int64_t last_training_step = -1;
  std::int64_t samples = 0;          ///< Trained on, over all ranks.
  std::optional<double> train_loss;  ///< The mean over those, each before its own update.
  std::vector<double> step_losses;
  Metrics training;  ///< Of each sample's prediction before its own update.
  Metrics evaluation;
  std::vector<RemapCounts> remaps;  ///< By table, over the training steps; empty without any.
  /// The distinct (table, id) pairs that came to each rank in training steps. An id is a table's
  /// row, or under managed collision the raw id.
  std::vector<std::int64_t> unique_ids_per_rank;
};

struct TrainingOptions {
  std::int64_t epochs = 1;  ///< How many to run, from the position that `before_training` leaves.
  /// Called on every rank. It may load the model and move the position.
  std::function<void(const ModelAtRest&)> before_training;
  /// Called on every rank, unless the epoch diverged. One that only evaluates leaves the position
  /// as it was.
  std::function<void(const ModelAtRest&, const EpochResult&)> after_epoch;
  /// Called on rank 0, for each step.
  std::function<void(const TrainingProgress&)> on_progress;
  /// Called on rank 0 for each training step, in order, and at most a few steps late.
  std::function<void(const StepResult&)> on_step;
  /// Hears of an error before the rank unwinds through streams that may wait for other ranks.
  std::function<void(const std::exception&)> on_error;
  ComputeDevice device = ComputeDevice::Cpu;
  GpuUse gpu_use;  ///< `run_training` sets it.
};

struct TrainingResult {
  std::vector<EpochResult> epochs;  ///< Those that were completed.
  /// Where the loss or a dense parameter was first seen to be NaN or infinite.
  std::optional<TrainingPosition> divergence;
};

/// What every rank of `shardsim train` does, on every backend. All return the same result. `feed`
/// must serve this rank: a process of its own passes `TrainingFeed(job, {rank, rank + 1})`.
[[nodiscard]] TrainingResult train_rank(const TrainingJob& job, const TrainingOptions& options,
                                        Communicator& world, Device& device, TrainingFeed& feed);

/// Trains on the backend's ranks. A rank's error is thrown in every process, and a race, hang or
/// mismatched collective is an InvariantError.
[[nodiscard]] TrainingResult run_training(TrainingJob job, TrainingOptions options = {},
                                          std::uint64_t schedule_seed = 0,
                                          Backend& backend = simulator());

// A whole DLRM in a checkpoint: its embeddings, its dense layers and their optimizer state, the
// epoch that comes next, and which samples were held out. Both calls are collective.

void save_training(const TrainingJob& job, const ModelAtRest& model, FileSystem& files,
                   const std::string& directory);

/// Returns what the user should know about state that did not carry over as it was. Dense layers of
/// another shape are a CheckpointError.
[[nodiscard]] std::vector<std::string> load_training(const TrainingJob& job,
                                                     const ModelAtRest& model, FileSystem& files,
                                                     const std::string& directory);

}  // namespace shardsim::sim
