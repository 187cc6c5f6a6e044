#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "shardsim/device/thread_pool.h"
#include "shardsim/kernels/lookup_kernel.h"

// The least that any lookup must do: bring each line of each row into the core, and write as many
// bytes as the output has. It checks nothing, loads one byte a line and writes zeros.
namespace shardsim::bench {

inline std::int64_t row_bytes_of(const RowAccessor& store) {
  return store.width * (store.fp16 ? 2 : 4);
}

/// `kLevel` is the cache to prefetch into.
template <int kLevel>
unsigned sum_of_first_bytes(const RowAccessor& store, std::span<const std::int64_t> rows,
                            std::span<float> output, std::int64_t lines_prefetched) {
  constexpr std::size_t kAhead = 32;
  constexpr std::int64_t kLineBytes = 64;
  const auto* table = static_cast<const unsigned char*>(store.weights);
  const std::int64_t row_bytes = row_bytes_of(store);
  const std::int64_t prefetched_bytes = std::min(row_bytes, lines_prefetched * kLineBytes);
  unsigned sum = 0;
  std::size_t written = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const unsigned char* later = table + rows[std::min(i + kAhead, rows.size() - 1)] * row_bytes;
    for (std::int64_t at = 0; at < prefetched_bytes; at += kLineBytes) {
      __builtin_prefetch(later + at, 0, 4 - kLevel);
    }
    const unsigned char* row = table + rows[i] * row_bytes;
    for (std::int64_t at = 0; at < row_bytes; at += kLineBytes) sum += row[at];
    if ((i + 1) % kAhead != 0 && i + 1 < rows.size()) continue;
    const std::size_t end = output.size() * (i + 1) / rows.size();
    std::memset(output.data() + written, 0, (end - written) * sizeof(float));
    written = end;
  }
  return sum;
}

inline void read_rows_barely(const LookupBatch& batch, std::span<float> output,
                             std::int64_t lines_prefetched, int level) {
  const auto read = level == 1 ? sum_of_first_bytes<1> : sum_of_first_bytes<2>;
  constexpr std::int64_t kPartsPerRun = 8;
  static std::atomic<unsigned> keeps_the_loads = 0;
  const std::int64_t task_count = count_of(batch.runs) * kPartsPerRun;
  const std::int64_t share = count_of(output) / task_count;
  parallel_for(task_count, [&](std::int64_t task) {
    const BagRun& run = batch.runs[task / kPartsPerRun];
    const auto id_at = [&](std::int64_t part) {
      return run.ids.begin + run.ids.size() * part / kPartsPerRun;
    };
    const Range ids{id_at(task % kPartsPerRun), id_at(task % kPartsPerRun + 1)};
    keeps_the_loads += read(batch.stores[run.store]->accessor(), part_of(batch.rows.span(), ids),
                            output.subspan(task * share, share), lines_prefetched);
  });
}

}  // namespace shardsim::bench
