#pragma once

#include <cstdint>
#include <memory_resource>
#include <vector>

#include "shardsim/kernels/row_accessor.h"

namespace shardsim {

/// Owns the map behind a RowIndexView. An empty one of the host allocates nothing.
class RowIndex {
 public:
  RowIndex() = default;
  /// In `gpu_memory`, unless that is null.
  explicit RowIndex(std::pmr::memory_resource* gpu_memory);

  /// Valid until the next `insert` or `erase`.
  [[nodiscard]] RowIndexView view() const {
    if (entries_.empty()) return {kNoEntries, 1};
    return {entries_.data(), bits_};
  }
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The row's slot, or kNoRow.
  [[nodiscard]] std::int64_t find(std::int64_t row) const {
    const RowIndexView map = view();
    return map.entries[map.position_of(row)].slot;
  }
  /// Ascending.
  [[nodiscard]] std::vector<std::int64_t> rows() const;

  /// Requires a row that is not in the map.
  void insert(RowSlot entry);
  /// Requires a row that is in the map.
  void erase(std::int64_t row);

 private:
  static constexpr RowSlot kNoEntries[2] = {};

  void grow();

  std::pmr::vector<RowSlot> entries_;
  std::uint32_t bits_ = 0;
  std::int64_t size_ = 0;
};

}  // namespace shardsim
