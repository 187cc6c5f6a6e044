// A hash table at most half full holds one place for each distinct id of each group. Which cell an
// id gets depends on timing, but the place that it ends with, the least, does not. That takes two
// passes, where a sort by 64-bit ids would take eight.

#include "shardsim/kernels/cuda/first_occurrences.cuh"

#include <bit>

#include "shardsim/core/random.h"
#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

constexpr std::int64_t kNoPlace = -1;

__global__ void enter_places(Span<const std::int64_t> ids, Span<const Range> groups,
                             Span<std::int64_t> cells, Span<std::int64_t> cell_of_id) {
  const std::int64_t mask = cells.size() - 1;
  for (const std::int64_t place : thread_items(ids.size())) {
    const std::int64_t index = range_index(groups, place);
    const Range group = index < groups.size() ? groups.load(index) : Range{};
    if (!group.contains(place)) {
      cell_of_id.store(place, +kNoPlace);
      continue;
    }
    const std::int64_t id = ids.load(place);
    std::int64_t cell = static_cast<std::int64_t>(Random(index).at(id).bits()) & mask;
    for (;; cell = (cell + 1) & mask) {
      // A stale value is harmless: a cell keeps its id once it has one, and its place only falls.
      // Reading first spares most repeats of a hot id their atomic.
      std::int64_t held = cells.load(cell);
      if (held == kNoPlace) held = cells.atomic_compare_exchange(cell, kNoPlace, place);
      if (held == kNoPlace) break;
      if (!group.contains(held) || ids.load(held) != id) continue;
      if (place < held) cells.atomic_min(cell, place);
      break;
    }
    cell_of_id.store(place, cell);
  }
}

__global__ void read_first_places(Span<const std::int64_t> cells, Span<std::int64_t> places) {
  for (const std::int64_t place : thread_items(places.size())) {
    const std::int64_t cell = places.load(place);
    places.store(place, cell == kNoPlace ? place : cells.load(cell));
  }
}

}  // namespace

Span<const std::int64_t> first_occurrences(Launcher& gpu, Span<const std::int64_t> ids,
                                           const std::vector<Range>& groups) {
  std::uint64_t grouped_count = 0;
  for (const Range& group : groups) grouped_count += group.size();
  const auto cells =
      gpu.scratch<std::int64_t>(static_cast<std::int64_t>(std::bit_ceil(2 * grouped_count)));
  const auto places = gpu.scratch<std::int64_t>(ids.size());
  const Grid grid = gpu.grid_for(ids.size());
  gpu.fill_bytes(cells, 0xFF);
  gpu.launch("enter_places", enter_places, grid, ids, gpu.upload(groups), cells, places);
  gpu.launch("read_first_places", read_first_places, grid, cells, places);
  return places;
}

}  // namespace shardsim::SHARDSIM_GPU
