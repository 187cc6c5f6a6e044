#include "shardsim/kernels/cpu/occurrences.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <numeric>

#include "shardsim/core/tuning.h"
#include "shardsim/device/thread_pool.h"

namespace shardsim::cpu {
namespace {

/// More tasks than threads let one that starts late, or draws long bags, be made up for.
constexpr std::int64_t kForwardTasksPerThread = 4;

std::int64_t cost_of(const BagRun& run, const RowAccessor& store) {
  return (run.ids.size() + run.vector_count()) * (store.width / 16 + 1);
}

std::int64_t cost_of(const LaunchedBatch& batch, std::span<const BagRun> runs) {
  std::int64_t cost = 0;
  for (const BagRun& run : runs) cost += cost_of(run, batch.accessor(run.store));
  return cost;
}

/// Into how many parts to cut `cost`, if `total` is to make `total_parts`.
std::int64_t parts_for(std::int64_t cost, std::int64_t total, std::int64_t total_parts) {
  const std::int64_t part_cost = total / total_parts + 1;
  return (cost + part_cost - 1) / part_cost;
}

BagRun vectors_of(const BagRun& run, const IdArrays& ids, Range vectors) {
  BagRun part = run;
  part.bags = {run.bags.begin + vectors.begin, run.bags.begin + vectors.end};
  part.ids = {ids.ids_of(run, vectors.begin).begin, ids.ids_of(run, vectors.end - 1).end};
  part.vector_offset += vectors.begin * run.vector_stride;
  return part;
}

}  // namespace

SortedGradients OccurrenceSorter::sort(const StoreGradients& input, RowShare share) {
  const std::int64_t count = collect(input, share);
  if (count <= tuning().insertion_sort_ids) {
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
// about as many values as there are ids, up to a limit.
void OccurrenceSorter::radix_sort(std::int64_t count, std::int64_t row_count) {
  const auto bits_of = [](std::int64_t x) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(x)));
  };
  const int row_bits = bits_of(row_count - 1);
  if (row_bits == 0) return;
  const int widest_digit = std::min(bits_of(count), tuning().radix_digit_bits);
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

std::int32_t threads_for(const LaunchedBatch& batch) {
  const std::int64_t worth = cost_of(batch, batch.runs()) / tuning().least_cost_per_thread;
  if (worth < 2) return 1;
  return static_cast<std::int32_t>(
      std::min<std::int64_t>(worth, tuning().threads > 0 ? tuning().threads : cpu_thread_count()));
}

void plan_forward(const LaunchedBatch& batch, std::int32_t thread_count,
                  std::vector<BagRun>& tasks) {
  tasks.clear();
  const std::int64_t total = cost_of(batch, batch.runs());
  const std::int64_t total_parts = thread_count == 1 ? 1 : thread_count * kForwardTasksPerThread;
  for (const BagRun& run : batch.runs()) {
    const std::int64_t count = run.vector_count();
    const std::int64_t parts =
        std::min(count, parts_for(cost_of(run, batch.accessor(run.store)), total, total_parts));
    for (std::int64_t part = 0; part < parts; ++part) {
      tasks.push_back(
          vectors_of(run, batch.ids(), {count * part / parts, count * (part + 1) / parts}));
    }
  }
}

void plan_update(const LaunchedBatch& batch, std::int32_t thread_count,
                 std::vector<UpdateTask>& tasks) {
  tasks.clear();
  const std::int64_t total = cost_of(batch, batch.runs());
  for (std::int64_t store = 0; store < batch.store_count(); ++store) {
    // Each share reads all the store's ids, so there are no more than there are threads.
    const std::int64_t cost = cost_of(batch, batch.gradients_of(store, nullptr).runs);
    const auto count = static_cast<std::int32_t>(parts_for(cost, total, thread_count));
    for (std::int32_t index = 0; index < count; ++index) {
      tasks.push_back({store, {index, count}, cost / count});
    }
  }
  if (thread_count > 1) std::ranges::sort(tasks, std::greater{}, &UpdateTask::cost);
}

}  // namespace shardsim::cpu
