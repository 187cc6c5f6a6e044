#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "shardsim/os/spool.h"

// Stable sorts of more data than fits in memory.
namespace shardsim {

/// Keeps sorted runs in a spool, and merges them as they are read. A run is a list of groups, each
/// a key and its values, so the merge compares keys and not values. Of equal keys, the one that was
/// added first comes first. `Key` is a tuple or a pair of 64-bit integers.
template <typename Key>
class SortedRuns {
 public:
  struct Group {
    Spool::Reader values;  ///< Whoever gets one counts it off `values_left`.
    Key key{};
    std::int64_t values_left = 0;
  };

  explicit SortedRuns(Spool spool) : spool_(std::move(spool)) {}
  SortedRuns(const SortedRuns&) = delete;
  SortedRuns& operator=(const SortedRuns&) = delete;

  /// Keys must not descend within a run. Follow it with `value_count` calls of `put`.
  void start_group(const Key& key, std::int64_t value_count) {
    std::apply([this](auto... parts) { (this->put(parts), ...); }, key);
    put(value_count);
  }
  void put(std::int64_t number) {
    if (block_.size() == kBlockLength) end_block();
    block_.push_back(number);
  }
  void end_run() {
    if (block_.empty()) return;
    end_block();
    runs_.push_back({spool_.read({run_begin_, spool_.position()})});
    run_begin_ = spool_.position();
    load_group(runs_.size() - 1);
  }

  [[nodiscard]] bool empty() const { return heads_.empty(); }
  /// The group with the least key.
  [[nodiscard]] Group& front() { return runs_[heads_.front().second]; }
  /// Requires that all values of `front` have been read.
  void pop() {
    std::pop_heap(heads_.begin(), heads_.end(), std::greater());
    const std::size_t run = heads_.back().second;
    heads_.pop_back();
    load_group(run);
  }

 private:
  /// The merge holds a block of every run, so they are small.
  static constexpr std::size_t kBlockLength = 1024;

  void end_block() {
    spool_.append(block_);
    block_.clear();
  }
  void load_group(std::size_t run) {
    Group& group = runs_[run];
    if (group.values.at_end()) return;
    std::apply([&](auto&... parts) { ((parts = group.values.get()), ...); }, group.key);
    group.values_left = group.values.get();
    heads_.emplace_back(group.key, run);
    std::push_heap(heads_.begin(), heads_.end(), std::greater());
  }

  Spool spool_;
  std::vector<std::int64_t> block_;
  std::int64_t run_begin_ = 0;
  std::vector<Group> runs_;                         ///< The current group of each run.
  std::vector<std::pair<Key, std::size_t>> heads_;  ///< A heap of those groups' keys and runs.
};

/// Sorts records of a key and a value, in radix-sorted runs. Add them all, then take them all.
class RecordSorter {
 public:
  explicit RecordSorter(const Workspace& workspace);

  void add(std::int64_t key, std::int64_t value) {
    unsorted_.push_back({key, value});
    ++size_;
    if (count_of(unsorted_) == run_length_) end_run();
  }
  /// Adds each of the keys, with the values from `first_value` up.
  void add_numbered(std::span<const std::int64_t> keys, std::int64_t first_value);
  /// How many records are left.
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The next `count` records, each as its key and then its value.
  [[nodiscard]] std::vector<std::int64_t> take(std::int64_t count);

 private:
  struct Record {
    std::int64_t key;
    std::int64_t value;
  };

  void radix_sort();
  void end_run();

  std::int64_t run_length_;
  std::int64_t size_ = 0;
  std::vector<Record> unsorted_;
  std::vector<Record> scratch_;
  SortedRuns<std::tuple<std::int64_t>> runs_;
};

}  // namespace shardsim
