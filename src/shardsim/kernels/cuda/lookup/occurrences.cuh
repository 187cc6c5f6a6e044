#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/tuning.h"
#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"

// Groups the ids of a batch by store and row, keeping their order within a row. A row's *key* is
// its number after the rows of the stores before it, so one sort serves all the tables.
namespace shardsim::SHARDSIM_GPU::table_lookup {

/// One thread finds a row's store, so that the lanes of its team need not each search for it.
struct DistinctRow {
  std::int64_t store;  ///< In the batch.
  std::int64_t row;
  std::int64_t first_occurrence;
};

struct RowOccurrences {
  std::int64_t store;
  std::int64_t row;
  Range occurrences;
};

struct SortedRows {
  Range stores;             ///< In the batch.
  std::int64_t widest = 0;  ///< Of those stores that have ids.
  /// By store and row. After the last row comes an entry that ends it.
  Span<const DistinctRow> rows;
  /// For each occurrence and for the end, the number of rows that begin before it.
  Span<const std::int64_t> rows_before;
  Span<const std::int64_t> vector_offsets;  ///< By occurrence. Those of kNoRow come last.
  Span<const float> weights;                ///< By occurrence; empty if no run is weighted.
  int chunk_bits = tuning().gpu_chunk_bits;

  [[nodiscard]] __host__ __device__ std::int64_t chunk_ids() const {
    return std::int64_t{1} << chunk_bits;
  }
  [[nodiscard]] __host__ __device__ std::int64_t id_count() const { return vector_offsets.size(); }
  [[nodiscard]] __device__ std::int64_t row_count() const { return rows_before.load(id_count()); }
  /// How many rows the stores before this one have. It may be the end of `stores`.
  [[nodiscard]] __device__ std::int64_t first_row_of(std::int64_t store) const {
    if (store == stores.begin) return 0;
    if (store == stores.end) return row_count();
    // Place p stands for "the first p rows are of earlier stores".
    const auto start_of = [&](std::int64_t p) { return rows[p - 1].store + 1; };
    return place_holding(store, row_count() + 1, start_of);
  }
  [[nodiscard]] __device__ RowOccurrences row_at(std::int64_t i) const {
    const DistinctRow row = rows.load(i);
    return {row.store, row.row, {row.first_occurrence, rows[i + 1].first_occurrence}};
  }
};

/// One result, unless the stores have more than 2^63 rows between them. It checks the batch, and
/// what it gives is safe to read even if that raises a fault.
[[nodiscard]] std::vector<SortedRows> sort_rows(Launcher& gpu, const PlacedBatch& batch);

/// For a kernel with `lanes` threads on each row. The number of distinct rows is known only on the
/// GPU, so this goes by a bound. If each thread has scratch memory, there are only about as many
/// blocks as can run at once, which keeps that memory small and in the cache.
[[nodiscard]] Grid grid_for_rows(const Launcher& gpu, const SortedRows& sorted, int lanes,
                                 bool has_scratch);

/// For each of the stores and for their end, the place of its first row among the sorted rows.
[[nodiscard]] Span<const std::int64_t> first_rows_of(Launcher& gpu, const SortedRows& sorted);

/// Fills what the rows of each store leave of its list with kNoRow and zeros. `device_lists` is a
/// copy of `lists`.
void pad_lists(Launcher& gpu, const SortedRows& sorted, Span<const std::int64_t> first_rows,
               const std::vector<GradientList>& lists, Span<const GradientList> device_lists);

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
