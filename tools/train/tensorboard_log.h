#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "shardsim/os/file_system.h"
#include "tools/train/training.h"

namespace shardsim::sim {

struct Scalar {
  std::string tag;
  double value = 0;  ///< Stored in fp32.
};

/// A TensorBoard event file. Each call writes whole records at once, without buffering, so that
/// TensorBoard can follow it. A `wall_time` is in seconds since the Unix epoch.
class EventFile {
 public:
  /// Makes the directory if need be, and in it a file that sorts after those of earlier times.
  EventFile(FileSystem& files, const std::string& directory, double wall_time);

  /// Tells TensorBoard to hide whatever the directory's earlier files have from `step` on.
  void start_session(std::int64_t step, double wall_time);
  void add(std::span<const Scalar> scalars, std::int64_t step, double wall_time);

 private:
  std::unique_ptr<FileWriter> file_;
};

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
