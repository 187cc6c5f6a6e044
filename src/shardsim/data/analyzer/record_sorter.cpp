#include "shardsim/data/analyzer/record_sorter.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "shardsim/core/error.h"

namespace shardsim::analysis {

RecordSorter::RecordSorter(const Workspace& workspace)
    : run_length_(2 * workspace.batch_size), spool_(workspace) {}

std::vector<std::int64_t> RecordSorter::take(std::int64_t count) {
  SHARDSIM_ASSERT(count <= size_);
  if (!unsorted_.empty()) {
    end_run();
    unsorted_.shrink_to_fit();
    scratch_ = std::vector<Record>();
  }
  size_ -= count;
  std::vector<std::int64_t> records(2 * count);
  for (auto next = records.begin(); next != records.end();) {
    const auto [key, index] = heads_.front();
    Run& run = runs_[index];
    for (; run.values_left > 0 && next != records.end(); --run.values_left) {
      *next++ = key;
      *next++ = run.numbers.get();
    }
    if (run.values_left > 0) break;
    std::pop_heap(heads_.begin(), heads_.end(), std::greater());
    heads_.pop_back();
    start_next_key(index);
  }
  return records;
}

// By the digits of a key's distance from the least, so a metric's few values take one pass or two.
void RecordSorter::radix_sort() {
  constexpr unsigned kDigitBits = 8;
  constexpr std::size_t kDigitCount = std::size_t{1} << kDigitBits;
  std::int64_t least = unsorted_.front().key;
  std::int64_t most = least;
  for (const Record& record : unsorted_) {
    least = std::min(least, record.key);
    most = std::max(most, record.key);
  }
  const auto distance = [least](std::int64_t key) {
    return static_cast<std::uint64_t>(key) - static_cast<std::uint64_t>(least);
  };
  scratch_.resize(unsorted_.size());
  for (unsigned shift = 0; shift < 64 && distance(most) >> shift != 0; shift += kDigitBits) {
    const auto digit = [&](const Record& record) {
      return (distance(record.key) >> shift) % kDigitCount;
    };
    std::vector<std::size_t> starts(kDigitCount + 1);
    for (const Record& record : unsorted_) ++starts[digit(record) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const Record& record : unsorted_) scratch_[starts[digit(record)]++] = record;
    unsorted_.swap(scratch_);
  }
}

void RecordSorter::end_run() {
  // The merge holds a block of every run, so they are small.
  constexpr std::size_t kBlockLength = 1024;
  radix_sort();
  const std::int64_t begin = spool_.position();
  std::vector<std::int64_t> block;
  const auto put = [&](std::int64_t number) {
    if (block.size() == kBlockLength) {
      spool_.append(block);
      block.clear();
    }
    block.push_back(number);
  };
  for (auto next = unsorted_.begin(); next != unsorted_.end();) {
    const auto end = std::find_if(next, unsorted_.end(),
                                  [&](const Record& record) { return record.key != next->key; });
    put(next->key);
    put(end - next);
    for (; next != end; ++next) put(next->value);
  }
  spool_.append(block);
  unsorted_.clear();
  runs_.push_back({spool_.read({begin, spool_.position()})});
  start_next_key(runs_.size() - 1);
}

void RecordSorter::start_next_key(std::size_t run) {
  Spool::Reader& numbers = runs_[run].numbers;
  if (numbers.at_end()) return;
  heads_.emplace_back(numbers.get(), run);
  runs_[run].values_left = numbers.get();
  std::push_heap(heads_.begin(), heads_.end(), std::greater());
}

}  // namespace shardsim::analysis
