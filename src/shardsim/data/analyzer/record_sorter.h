#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "shardsim/data/analyzer/spool.h"

namespace shardsim::analysis {

/// Sorts more records than fit in memory: they go to a spool in sorted runs, which are merged as
/// they are taken. Add them all, then take them all.
class RecordSorter {
 public:
  /// Compared field by field.
  using Record = std::array<std::int64_t, 3>;

  explicit RecordSorter(const Workspace& workspace);
  RecordSorter(const RecordSorter&) = delete;
  RecordSorter& operator=(const RecordSorter&) = delete;

  void add(const Record& record);
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The least record that is left.
  [[nodiscard]] std::optional<Record> take();

 private:
  void end_run();
  void advance(std::size_t run);

  std::int64_t run_length_;
  std::int64_t size_ = 0;
  std::vector<Record> unsorted_;
  Spool spool_;
  std::vector<Spool::Reader> runs_;
  std::vector<std::pair<Record, std::size_t>> heads_;  ///< A heap of each run's least record.
};

}  // namespace shardsim::analysis
