#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/cpu/fused_simd.h"
#include "shardsim/kernels/cpu/lookup_launch.h"

namespace shardsim::cpu {

/// Groups a store's ids by row, keeping their order within a row. It holds on to its memory, so a
/// steady step allocates nothing.
class OccurrenceSorter {
 public:
  /// The result is valid until the next call. Each row's slot is the row itself.
  [[nodiscard]] SortedGradients sort(const StoreGradients& input);

 private:
  std::int64_t collect(const StoreGradients& input);
  void insertion_sort(std::int64_t count);
  void radix_sort(std::int64_t count, std::int64_t row_count);
  std::int64_t find_rows(std::int64_t count);

  // Only ever grown, since resizing a vector writes its new elements.
  std::vector<Occurrence> occurrences_;
  std::vector<Occurrence> spare_;
  std::vector<const float*> vectors_;
  std::vector<std::uint32_t> digit_counts_;
  std::vector<DistinctRow> rows_;
};

/// The data of `scratch`, grown to at least `size` elements.
template <typename T>
[[nodiscard]] T* scratch_of(std::vector<T>& scratch, std::int64_t size) {
  if (count_of(scratch) < size) scratch.resize(size);
  return scratch.data();
}

}  // namespace shardsim::cpu
