#include "shardsim/kernels/row_index.h"

#include <algorithm>
#include <utility>

namespace shardsim {

RowIndex::RowIndex(std::pmr::memory_resource* gpu_memory)
    : entries_(gpu_memory != nullptr ? gpu_memory : std::pmr::get_default_resource()) {
  // A kernel cannot reach the entries that stand in for an empty map.
  if (gpu_memory != nullptr) grow();
}

std::vector<std::int64_t> RowIndex::rows() const {
  std::vector<std::int64_t> held;
  held.reserve(size_);
  for (const RowSlot& entry : entries_) {
    if (entry.row != kNoRow) held.push_back(entry.row);
  }
  std::sort(held.begin(), held.end());
  return held;
}

void RowIndex::insert(RowSlot entry) {
  // At most half full, so that probes stay short.
  if (2 * (size_ + 1) > count_of(entries_)) grow();
  entries_[view().position_of(entry.row)] = entry;
  ++size_;
}

// Probes stop at a free entry, so those that follow the new gap are placed afresh.
void RowIndex::erase(std::int64_t row) {
  const std::uint64_t mask = entries_.size() - 1;
  std::uint64_t position = view().position_of(row);
  entries_[position] = {};
  --size_;
  for (position = (position + 1) & mask; entries_[position].row != kNoRow;
       position = (position + 1) & mask) {
    const RowSlot entry = std::exchange(entries_[position], {});
    entries_[view().position_of(entry.row)] = entry;
  }
}

void RowIndex::grow() {
  const std::uint32_t bits = std::max(bits_ + 1, 3U);
  const auto old = std::exchange(
      entries_, std::pmr::vector<RowSlot>(std::size_t{1} << bits, entries_.get_allocator()));
  bits_ = bits;
  for (const RowSlot& entry : old) {
    if (entry.row != kNoRow) entries_[view().position_of(entry.row)] = entry;
  }
}

}  // namespace shardsim
