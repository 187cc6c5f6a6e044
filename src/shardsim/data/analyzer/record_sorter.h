#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "shardsim/data/analyzer/spool.h"

namespace shardsim::analysis {

/// A stable sort, by key, of more records than fit in memory. They go to a spool in radix-sorted
/// runs, which are merged as they are taken. A run lists each key once, so the merge compares keys
/// and not records. Add them all, then take them all.
class RecordSorter {
 public:
  explicit RecordSorter(const Workspace& workspace);
  RecordSorter(const RecordSorter&) = delete;
  RecordSorter& operator=(const RecordSorter&) = delete;

  void add(std::int64_t key, std::int64_t value) {
    unsorted_.push_back({key, value});
    ++size_;
    if (count_of(unsorted_) == run_length_) end_run();
  }
  /// How many records are left.
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The next `count` records, each as its key and then its value.
  [[nodiscard]] std::vector<std::int64_t> take(std::int64_t count);

 private:
  struct Record {
    std::int64_t key;
    std::int64_t value;
  };
  struct Run {
    Spool::Reader numbers;  ///< For each key: the key, how many values it has, and those.
    std::int64_t values_left = 0;
  };

  void radix_sort();
  void end_run();
  void start_next_key(std::size_t run);

  std::int64_t run_length_;
  std::int64_t size_ = 0;
  std::vector<Record> unsorted_;
  std::vector<Record> scratch_;
  Spool spool_;
  std::vector<Run> runs_;
  std::vector<std::pair<std::int64_t, std::size_t>> heads_;  ///< A heap of each run's least key.
};

}  // namespace shardsim::analysis
