#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tools/train/event_file.h"
#include "tools/train/training.h"

namespace shardsim::sim {

/// The scalars of `train --logdir`. Each is plotted against the number of steps done, which a
/// checkpoint carries, so a resumed run continues the curves.
class TensorBoardLog {
 public:
  /// A point sums `steps_per_point` training steps; left out, as few as give an epoch at most 1,000
  /// points. `job` must outlive the log.
  TensorBoardLog(const TrainingJob& job, FileSystem& files, const std::string& directory,
                 TrainingPosition start, std::optional<std::int64_t> steps_per_point);

  void add(const StepResult& step);
  void add(const EpochResult& epoch);

 private:
  /// Consecutive training steps.
  struct Stretch {
    std::int64_t steps = 0;
    std::int64_t samples = 0;
    double loss_sum = 0;
    double seconds = 0;
    std::vector<RemapCounts> remaps;

    void add(const StepResult& step);
  };

  void write_point(bool ends_epoch);

  const TrainingJob& job_;
  EventFile file_;
  std::int64_t steps_per_point_;
  std::int64_t steps_done_ = 0;
  Stretch point_;
  Stretch timed_;  ///< Since throughput was last written.
  Stretch epoch_;
};

}  // namespace shardsim::sim
