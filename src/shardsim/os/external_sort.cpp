#include "shardsim/os/external_sort.h"

#include <bit>
#include <numeric>

#include "shardsim/core/error.h"

namespace shardsim {

RecordSorter::RecordSorter(const Workspace& workspace)
    : run_length_(4 * workspace.batch_size), runs_(Spool(workspace)) {}

void RecordSorter::add_numbered(std::span<const std::int64_t> keys, std::int64_t first_value) {
  size_ += count_of(keys);
  while (!keys.empty()) {
    const std::int64_t held = count_of(unsorted_);
    const std::int64_t count = std::min(count_of(keys), run_length_ - held);
    unsorted_.resize(held + count);
    for (std::int64_t i = 0; i < count; ++i) unsorted_[held + i] = {keys[i], first_value++};
    keys = keys.subspan(count);
    if (held + count == run_length_) end_run();
  }
}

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
#pragma GCC unroll 4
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
  std::int64_t least = unsorted_.front().key;
  std::int64_t most = least;
  for (const Record& record : unsorted_) {
    least = std::min(least, record.key);
    most = std::max(most, record.key);
  }
  const auto distance = [least](std::int64_t key) {
    return static_cast<std::uint64_t>(key) - static_cast<std::uint64_t>(least);
  };
  SHARDSIM_ASSERT(unsorted_.size() <= UINT32_MAX);
  scratch_.resize(unsorted_.size());
  // One pass takes them all if there are more records than possible keys.
  const std::uint64_t digit_bits =
      distance(most) < unsorted_.size() ? std::bit_width(distance(most)) : 8;
  const std::uint64_t digit_count = std::uint64_t{1} << digit_bits;
  for (std::uint64_t shift = 0; shift < 64 && distance(most) >> shift != 0; shift += digit_bits) {
    const auto digit = [=](const Record& record) {
      return (distance(record.key) >> shift) & (digit_count - 1);
    };
    std::vector<std::uint32_t> starts(digit_count + 1);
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
