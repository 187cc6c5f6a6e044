#include "shardsim/data/analyzer/record_sorter.h"

#include <algorithm>
#include <functional>

namespace shardsim::analysis {

RecordSorter::RecordSorter(const Workspace& workspace)
    : run_length_(2 * workspace.batch_size), spool_(workspace) {}

void RecordSorter::add(const Record& record) {
  unsorted_.push_back(record);
  ++size_;
  if (count_of(unsorted_) == run_length_) end_run();
}

std::optional<RecordSorter::Record> RecordSorter::take() {
  if (!unsorted_.empty()) {
    end_run();
    unsorted_.shrink_to_fit();
  }
  if (heads_.empty()) return std::nullopt;
  std::pop_heap(heads_.begin(), heads_.end(), std::greater());
  const auto [least, run] = heads_.back();
  heads_.pop_back();
  advance(run);
  return least;
}

void RecordSorter::end_run() {
  std::sort(unsorted_.begin(), unsorted_.end());
  const std::int64_t begin = spool_.position();
  for (const Record& record : unsorted_) {
    for (const std::int64_t field : record) spool_.put(field);
  }
  unsorted_.clear();
  runs_.push_back(spool_.read({begin, spool_.position()}));
  advance(runs_.size() - 1);
}

void RecordSorter::advance(std::size_t run) {
  if (runs_[run].at_end()) return;
  Record record{};
  for (std::int64_t& field : record) field = runs_[run].get();
  heads_.emplace_back(record, run);
  std::push_heap(heads_.begin(), heads_.end(), std::greater());
}

}  // namespace shardsim::analysis
