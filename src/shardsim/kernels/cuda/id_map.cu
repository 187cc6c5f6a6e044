#include "shardsim/kernels/cuda/id_map.cuh"

#include <bit>

#include "shardsim/core/random.h"
#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

__global__ void move_cells(IdMapView from, IdMapView to) {
  for (const std::int64_t index : thread_items(from.words.size() / 2)) {
    const Pack<std::int64_t, 2> cell = from.words.load_pack<2>(2 * index);
    if (cell[1] >= 0) to.add(cell[0], cell[1]);
  }
}

__global__ void change_known_ids(Span<const IdMapView> maps, Span<const IdMapChange> changes,
                                 Span<std::uint8_t> is_new) {
  for (const std::int64_t i : thread_items(changes.size())) {
    const IdMapChange change = changes.load(i);
    const IdMapView map = maps.load(change.map);
    const std::int64_t word = map.find(change.id).word;
    if (word >= 0) map.words.store(word, change.row == kNoRow ? +IdMapView::kLeft : change.row);
    is_new.store(i, word < 0 && change.row != kNoRow ? 1 : 0);
  }
}

__global__ void add_new_ids(Span<const IdMapView> maps, Span<const IdMapChange> changes,
                            Span<const std::uint8_t> is_new) {
  for (const std::int64_t i : thread_items(changes.size())) {
    if (is_new.load(i) == 0) continue;
    const IdMapChange change = changes.load(i);
    maps.load(change.map).add(change.id, change.row);
  }
}

// A hash table at most half full holds one place for each distinct id of each group. Which cell an
// id gets depends on timing, but the place that it ends with, the least, does not. That takes two
// passes, where a sort by 64-bit ids would take eight.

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

void IdMap::expect(Launcher& gpu, const std::shared_ptr<Gpu>& memory, std::int64_t arriving_count,
                   std::int64_t leaving_count) {
  const std::int64_t cell_count = words_.span().size() / 2;
  if (2 * (used_cells_ + arriving_count) > cell_count) {
    // At most a third full, so that ids which come and go fill it again only after a while.
    const auto roomy = std::bit_ceil(static_cast<std::uint64_t>(3 * (size_ + arriving_count)));
    LastingArray<std::int64_t> fresh(2 * static_cast<std::int64_t>(roomy), memory);
    gpu.fill_bytes(fresh.span(), 0xFF);
    gpu.launch("move_cells", move_cells, gpu.grid_for(cell_count), view(), {fresh.span()});
    gpu.wait();
    words_ = std::move(fresh);
    used_cells_ = size_;
  }
  used_cells_ += arriving_count;
  size_ += arriving_count - leaving_count;
}

void IdMap::clear(Launcher& gpu) {
  gpu.wait();
  *this = {};
}

void change_maps(Launcher& gpu, const std::vector<IdMap>& maps,
                 const std::vector<IdMapChange>& changes) {
  if (changes.empty()) return;
  std::vector<IdMapView> host_views;
  host_views.reserve(maps.size());
  for (const IdMap& map : maps) host_views.push_back(map.view());
  const auto views = gpu.upload(host_views);
  const auto listed = gpu.upload(changes);
  const auto is_new = gpu.scratch<std::uint8_t>(listed.size());
  const Grid grid = gpu.grid_for(listed.size());
  gpu.launch("change_known_ids", change_known_ids, grid, views, listed, is_new);
  gpu.launch("add_new_ids", add_new_ids, grid, views, listed, is_new);
}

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
