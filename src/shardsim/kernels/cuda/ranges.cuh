#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "shardsim/kernels/cuda/launch.cuh"

// One launch serves many tables by laying their items end to end. A thread finds its table again by
// a binary search of an array that is small enough to stay in cache.
namespace shardsim::SHARDSIM_GPU {

class EndToEnd {
 public:
  Range add(std::int64_t count) { return ranges_.emplace_back(Range{total(), total() + count}); }

  [[nodiscard]] std::int64_t total() const { return ranges_.empty() ? 0 : ranges_.back().end; }
  [[nodiscard]] const std::vector<Range>& ranges() const { return ranges_; }
  /// Requires an item below `total()`.
  [[nodiscard]] std::int64_t index_of(std::int64_t item) const {
    std::int64_t index = 0;
    while (ranges_[index].end <= item) ++index;
    return index;
  }

 private:
  std::vector<Range> ranges_;
};

/// The bits that a sort must look at, if no key is above `largest`.
[[nodiscard]] inline int bits_for(std::int64_t largest) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(largest)));
}

/// The first of the ascending `ranges` that ends after `item`, or their count.
__device__ __forceinline__ std::int64_t range_index(Span<const Range> ranges, std::int64_t item) {
  std::int64_t first = 0;
  for (std::int64_t last = ranges.size(); first < last;) {
    const std::int64_t middle = (first + last) >> 1;
    if (ranges.load(middle).end <= item) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  return first;
}

/// How many of the ascending `values` are less than `bound`.
template <typename T>
__device__ __forceinline__ std::int64_t count_below(Span<const T> values, T bound) {
  std::int64_t first = 0;
  for (std::int64_t last = values.size(); first < last;) {
    const std::int64_t middle = (first + last) >> 1;
    if (values.load(middle) < bound) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  return first;
}

}  // namespace shardsim::SHARDSIM_GPU
