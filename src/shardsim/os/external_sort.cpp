#include "shardsim/os/external_sort.h"

#include <numeric>

#include "shardsim/core/error.h"

namespace shardsim {

RecordSorter::RecordSorter(const Workspace& workspace)
    : run_length_(4 * workspace.batch_size), runs_(Spool(workspace)) {}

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
    auto& group = runs_.front();
    const auto [key] = group.key;
    const auto values =
        group.values.get_some(std::min(group.values_left, (records.end() - next) / 2));
    for (const std::int64_t value : values) {
      *next++ = key;
      *next++ = value;
    }
    group.values_left -= count_of(values);
    if (group.values_left == 0) runs_.pop();
  }
  return records;
}

// It sorts by each key's distance from the least, so keys of a narrow range take few passes.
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
  radix_sort();
  for (auto next = unsorted_.begin(); next != unsorted_.end();) {
    const auto end = std::find_if(next, unsorted_.end(),
                                  [&](const Record& record) { return record.key != next->key; });
    runs_.start_group({next->key}, end - next);
    for (; next != end; ++next) runs_.put(next->value);
  }
  runs_.end_run();
  unsorted_.clear();
}

}  // namespace shardsim
