#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/os/external_sort.h"
#include "shardsim/readers/cells.h"
#include "shardsim/readers/sample_reader.h"

namespace shardsim::sim {

/// A cell of the time column is not a time.
class TimeError : public InputError {
 public:
  using InputError::InputError;
};

/// A file's samples by ascending time, with equal times in the file's order. They are sorted in
/// runs that are spilled to a temporary file and then merged, so the file may be larger than
/// memory.
class OrderedSamples {
 public:
  /// Without a `time_column`, the file's order is kept and nothing is held. Otherwise the first
  /// call of `next` reads the whole file, `run_bytes` at a time, and tells `on_progress` how many
  /// samples it has read.
  OrderedSamples(std::unique_ptr<SampleReader> file, std::string time_column,
                 std::function<void(std::int64_t)> on_progress = {},
                 std::int64_t run_bytes = std::int64_t{8} << 20);

  [[nodiscard]] SampleReader& file() const { return *file_; }
  [[nodiscard]] bool next(Sample& sample);
  /// Whether sorting moved a sample. It is known after the first `next`.
  [[nodiscard]] bool was_reordered() const { return was_reordered_; }

 private:
  void sort_file();

  std::unique_ptr<SampleReader> file_;
  std::string time_column_;
  std::function<void(std::int64_t)> on_progress_;
  std::int64_t run_bytes_;
  std::unique_ptr<SortedRuns<readers::SampleTime>> runs_;
  bool was_reordered_ = false;
};

}  // namespace shardsim::sim
