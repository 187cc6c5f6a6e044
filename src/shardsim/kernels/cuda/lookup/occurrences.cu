#include <algorithm>
#include <bit>

#include "shardsim/core/tuning.h"
#include "shardsim/kernels/cuda/lookup/occurrences.cuh"

namespace shardsim::SHARDSIM_GPU::table_lookup {
namespace {

/// Stores whose keys fit one sort.
struct SortGroup {
  Range stores;
  Range ids;                             ///< Among those of all the runs.
  std::vector<std::int64_t> first_keys;  ///< By store, and for the end.
  std::int64_t key_count = 0;
  std::int64_t widest = 0;
};

std::vector<SortGroup> sort_groups(const PlacedBatch& batch) {
  std::vector<SortGroup> groups(1);
  for (std::int64_t store = 0; store < count_of(batch.stores); ++store) {
    const bool has_ids = batch.id_counts[store] > 0;
    const std::int64_t key_count = has_ids ? batch.stores[store].row_count : 0;
    const std::int64_t taken = groups.back().key_count;
    if (has_ids && taken > 0 && key_count > tuning().gpu_sorted_rows - taken) {
      const std::int64_t first_id = groups.back().ids.end;
      groups.push_back({.stores = {store, store}, .ids = {first_id, first_id}});
    }
    SortGroup& group = groups.back();
    group.first_keys.push_back(group.key_count);
    group.key_count += key_count;
    group.ids.end += batch.id_counts[store];
    ++group.stores.end;
    if (has_ids) group.widest = std::max(group.widest, batch.stores[store].width);
  }
  for (SortGroup& group : groups) group.first_keys.push_back(group.key_count);
  return groups;
}

struct IdTerms {
  Span<std::int64_t> vector_offsets;
  Span<float> weights;
};

/// The sort carries one value for each key. Without weights that is the vector's offset itself.
/// With them it is the id's place in `terms`. It also checks the bags of `checked_count` vectors.
__global__ void list_ids(DeviceBatch batch, Range ids, std::int64_t first_store,
                         Span<const std::int64_t> first_keys, Span<std::uint64_t> keys,
                         Span<std::int64_t> values, IdTerms terms, std::int64_t checked_count) {
  batch.check_bags(checked_count);
  const std::int64_t no_key = first_keys.load(first_keys.size() - 1);
  for (const std::int64_t i : thread_items(ids.size())) {
    const IdPlace place = batch.id_at(ids.begin + i);
    const std::int64_t row = batch.rows.load(place.id);
    const std::int64_t first_key = first_keys.load(place.run->store - first_store);
    keys.store(i, row == kNoRow || !batch.accepts_row(*place.run, row) ? no_key : first_key + row);
    values.store(i, terms.weights.empty() ? place.vector_offset : i);
    if (terms.weights.empty()) continue;
    terms.vector_offsets.store(i, place.vector_offset);
    terms.weights.store(i, place.run->weighted ? batch.weights.load(place.id) : 1.0F);
  }
}

/// Puts the terms in sorted order. `sorted.vector_offsets` comes with their places in `by_id`.
__global__ void gather_terms(IdTerms by_id, IdTerms sorted) {
  for (const std::int64_t i : thread_items(sorted.weights.size())) {
    const std::int64_t place = sorted.vector_offsets.load(i);
    sorted.vector_offsets.store(i, by_id.vector_offsets.load(place));
    sorted.weights.store(i, by_id.weights.load(place));
  }
}

__global__ void list_rows(SortedKeys keys, std::int64_t first_store,
                          Span<const std::int64_t> first_keys, Span<const std::int64_t> rows_before,
                          Span<DistinctRow> rows) {
  for (const std::int64_t i : thread_items(rows_before.size())) {
    if (!keys.changes_at(i)) continue;
    const std::int64_t key = keys.at(i);
    const std::int64_t store =
        place_holding(key, first_keys.size(), [&](std::int64_t s) { return first_keys.load(s); });
    rows.store(rows_before.load(i), {first_store + store, key - first_keys.load(store), i});
  }
}

__global__ void find_first_rows(SortedRows sorted, Span<std::int64_t> first_rows) {
  for (const std::int64_t store : thread_items(first_rows.size())) {
    first_rows.store(store, sorted.first_row_of(sorted.stores.begin + store));
  }
}

__global__ void fill_padding(Span<const GradientList> lists, Span<const std::int64_t> first_rows) {
  for (std::int64_t store = 0; store < lists.size(); ++store) {
    const GradientList list = lists.load(store);
    const std::int64_t used = first_rows.load(store + 1) - first_rows.load(store);
    const std::int64_t unused = list.rows.size() - used;
    if (unused == 0) continue;
    const std::int64_t width = list.vectors.size() / list.rows.size();
    for (const std::int64_t i : thread_items(unused)) list.rows.store(used + i, +kNoRow);
    for (const std::int64_t i : thread_items(unused * width)) {
      list.vectors.store(used * width + i, 0);
    }
  }
}

SortedRows sort_group(Launcher& gpu, const PlacedBatch& batch, const SortGroup& group) {
  const std::int64_t count = group.ids.size();
  const bool weighted = std::any_of(batch.runs.begin(), batch.runs.end(),
                                    [](const BagRun& run) { return run.weighted; });
  const std::int64_t weight_count = weighted ? count : 0;
  const Span<const std::int64_t> first_keys = gpu.constant(group.first_keys);
  const auto keys = gpu.scratch<std::uint64_t>(count);
  const auto values = gpu.scratch<std::int64_t>(count);
  const IdTerms by_id{gpu.scratch<std::int64_t>(weight_count), gpu.scratch<float>(weight_count)};
  const std::int64_t checked_count = group.stores.begin == 0 ? batch.totals().first_vector : 0;
  gpu.launch("list_ids", list_ids, gpu.grid_for(std::max(count, checked_count)), batch.device,
             group.ids, group.stores.begin, first_keys, keys, values, by_id, checked_count);

  const auto sorted_keys = gpu.scratch<std::uint64_t>(count);
  const IdTerms terms{gpu.scratch<std::int64_t>(count), gpu.scratch<float>(weight_count)};
  const auto key_bits = std::bit_width(static_cast<std::uint64_t>(group.key_count) | 1U);
  gpu.sort_pairs(keys, sorted_keys, values, terms.vector_offsets, static_cast<int>(key_bits));
  gpu.launch("gather_terms", gather_terms, gpu.grid_for(weight_count), by_id, terms);

  const SortedKeys sorted{sorted_keys, group.key_count};
  const auto rows_before = gpu.scratch<std::int64_t>(count + 1);
  const auto rows = gpu.scratch<DistinctRow>(std::min(count, group.key_count) + 1);
  gpu.count_distinct(sorted, rows_before);
  gpu.launch("list_rows", list_rows, gpu.grid_for(count + 1), sorted, group.stores.begin,
             first_keys, rows_before, rows);
  return {.stores = group.stores,
          .widest = group.widest,
          .rows = rows,
          .rows_before = rows_before,
          .vector_offsets = terms.vector_offsets,
          .weights = terms.weights};
}

}  // namespace

std::vector<SortedRows> sort_rows(Launcher& gpu, const PlacedBatch& batch) {
  std::vector<SortedRows> sorted;
  for (const SortGroup& group : sort_groups(batch)) {
    sorted.push_back(sort_group(gpu, batch, group));
  }
  return sorted;
}

Grid grid_for_rows(const Launcher& gpu, const SortedRows& sorted, int lanes, bool has_scratch) {
  Grid grid = gpu.grid_for(sorted.rows.size() - 1, lanes);
  if (has_scratch) {
    // A multiprocessor holds 24 warps of such a kernel, where the filling count allows it 32
    // blocks.
    const std::int64_t resident_warps = units_covering(3 * gpu.queue().filling_block_count(), 4);
    grid.blocks = std::min(grid.blocks, units_covering(resident_warps, grid.threads / kWarpSize));
  }
  return grid;
}

Span<const std::int64_t> first_rows_of(Launcher& gpu, const SortedRows& sorted) {
  const auto first_rows = gpu.scratch<std::int64_t>(sorted.stores.size() + 1);
  gpu.launch("find_first_rows", find_first_rows, gpu.grid_for(first_rows.size()), sorted,
             first_rows);
  return first_rows;
}

void pad_lists(Launcher& gpu, const SortedRows& sorted, Span<const std::int64_t> first_rows,
               const std::vector<GradientList>& lists, Span<const GradientList> device_lists) {
  std::int64_t largest = 0;
  for (std::int64_t store = sorted.stores.begin; store < sorted.stores.end; ++store) {
    largest = std::max({largest, lists[store].rows.size(), lists[store].vectors.size()});
  }
  gpu.launch("fill_padding", fill_padding, gpu.grid_for(largest),
             device_lists.part(sorted.stores.begin, sorted.stores.size()), first_rows);
}

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
