#include "shardsim/kernels/cpu/occurrences.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace shardsim::cpu {

SortedGradients OccurrenceSorter::sort(const StoreGradients& input, RowShare share) {
  constexpr std::int64_t kMostForInsertionSort = 32;
  const std::int64_t count = collect(input, share);
  if (count <= kMostForInsertionSort) {
    insertion_sort(count);
  } else {
    radix_sort(count, input.row_count);
  }
  const std::int64_t row_count = find_rows(count);
  return {.rows = rows_.data(),
          .row_count = row_count,
          .occurrences = occurrences_.data(),
          .occurrence_count = count,
          .vectors = vectors_.data(),
          .weighted = std::ranges::any_of(input.runs, &BagRun::weighted)};
}

std::int64_t OccurrenceSorter::collect(const StoreGradients& input, RowShare share) {
  std::int64_t id_count = 0;
  std::int64_t vector_count = 0;
  for (const BagRun& run : input.runs) {
    id_count += run.ids.size();
    vector_count += run.vector_count();
  }
  // Counting in 32 bits keeps an occurrence to 16 bytes.
  require_within("ids or bags of one store in one launch", {0, std::max(id_count, vector_count)},
                 std::numeric_limits<std::uint32_t>::max());
  Occurrence* next = scratch_of(occurrences_, id_count);
  const float** vectors = scratch_of(vectors_, vector_count);
  const IdArrays ids = input.ids;
  std::uint32_t vector = 0;
  for (const BagRun run : input.runs) {
    for (std::int64_t i = 0; i < run.vector_count(); ++i, ++vector) {
      vectors[vector] = input.gradients + run.vector_offset + i * run.vector_stride;
      const Range bag = ids.ids_of(run, i);
      for (std::int64_t id = bag.begin; id < bag.end; ++id) {
        const std::int64_t row = ids.rows[id];
        if (row == kNoRow) continue;
        *next = {row, vector, run.weighted ? ids.weights[id] : 1.0F};
        // Whose row it is cannot be predicted, so the next overwrites one that is not ours.
        next += share.count == 1 ? 1 : static_cast<int>(share.has(row));
      }
    }
  }
  return next - occurrences_.data();
}

void OccurrenceSorter::insertion_sort(std::int64_t count) {
  for (std::int64_t i = 1; i < count; ++i) {
    const Occurrence moved = occurrences_[i];
    std::int64_t place = i;
    for (; place > 0 && occurrences_[place - 1].row > moved.row; --place) {
      occurrences_[place] = occurrences_[place - 1];
    }
    occurrences_[place] = moved;
  }
}

// Least significant digit first, over only the bits that a row of this shard can have. A digit has
// about as many values as there are ids, up to the 2,048 whose write positions stay in cache.
void OccurrenceSorter::radix_sort(std::int64_t count, std::int64_t row_count) {
  const auto bits_of = [](std::int64_t x) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(x)));
  };
  const int row_bits = bits_of(row_count - 1);
  if (row_bits == 0) return;
  const int widest_digit = std::min(bits_of(count), 11);
  const int pass_count = (row_bits + widest_digit - 1) / widest_digit;
  const int digit_bits = (row_bits + pass_count - 1) / pass_count;
  const std::int64_t digit_count = std::int64_t{1} << digit_bits;
  std::uint32_t* places = scratch_of(digit_counts_, digit_count);

  for (int shift = 0; shift < row_bits; shift += digit_bits) {
    const Occurrence* from = occurrences_.data();
    Occurrence* to = scratch_of(spare_, count);
    const auto digit_of = [=](std::int64_t i) {
      return (from[i].row >> shift) & (digit_count - 1);
    };
    std::fill_n(places, digit_count, 0);
    for (std::int64_t i = 0; i < count; ++i) ++places[digit_of(i)];
    std::exclusive_scan(places, places + digit_count, places, 0U);
    for (std::int64_t i = 0; i < count; ++i) to[places[digit_of(i)]++] = from[i];
    occurrences_.swap(spare_);
  }
}

std::int64_t OccurrenceSorter::find_rows(std::int64_t count) {
  DistinctRow* rows = scratch_of(rows_, count);
  const Occurrence* sorted = occurrences_.data();
  std::int64_t last = -1;
  std::int64_t previous = kNoRow;
  // Whether a row repeats is unpredictable, so each occurrence overwrites instead of branching.
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t row = sorted[i].row;
    last += row != previous ? 1 : 0;
    rows[last] = {.slot = row, .end = i + 1};
    previous = row;
  }
  return last + 1;
}

}  // namespace shardsim::cpu
