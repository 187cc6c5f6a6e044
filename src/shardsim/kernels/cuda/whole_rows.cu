#include "shardsim/kernels/cuda/whole_rows.cuh"

#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace whole_rows {
namespace {

struct ListedStore {
  RowAccessor rows;
  InitialWeights initial;
  std::int64_t first_value;    ///< In the buffer.
  Span<const RowSlot> places;  ///< Empty if the items are all its rows.
};

struct RowTask {
  Span<const ListedStore> stores;
  Span<const Range> items;
  std::int64_t item_count;
  Span<float> buffer;
  float divisor;
};

// One row's part of the weights or of a state. `listed` is where the buffer has it.
template <RowAction kAction, typename Stored, typename FirstValue>
__device__ __forceinline__ void move_field(const RowTask& task, Span<Stored> field,
                                           std::int64_t width, std::int64_t slot,
                                           std::int64_t listed, FirstValue first_value) {
  constexpr bool kIsHalf = std::is_same_v<Stored, std::uint16_t>;
  for (std::int64_t column = lane_index(); column < width; column += kWarpSize) {
    const std::int64_t stored = slot * width + column;
    if constexpr (kAction == RowAction::Read) {
      float value = 0;
      if (slot == kNoRow) {
        value = first_value(column);
      } else if constexpr (kIsHalf) {
        value = widen_fp16(field.load(stored));
      } else {
        value = field.load(stored);
      }
      task.buffer.store(listed + column, value);
    } else {
      const float value = kAction == RowAction::Reset
                              ? first_value(column)
                              : task.buffer.load(listed + column) / task.divisor;
      if constexpr (kIsHalf) {
        field.store(stored, narrow_fp16(value));
      } else {
        field.store(stored, value);
      }
    }
  }
}

// A warp per row. A row that a sparse store has not made still has its initial weights.
template <RowAction kAction>
__global__ void move_whole_rows(RowTask task) {
  for (const std::int64_t item : warp_items(task.item_count)) {
    const std::int64_t index = range_index(task.items, item);
    const Range items = task.items.load(index);
    const ListedStore& store = task.stores[index];
    const RowAccessor& rows = store.rows;
    const std::int64_t number = item - items.begin;
    const RowSlot place =
        store.places.empty() ? RowSlot{number, number} : store.places.load(number);
    const std::int64_t slot = place.slot;
    if (slot == kNoRow && kAction != RowAction::Read) continue;

    std::int64_t field_start = store.first_value;
    const auto move = [&](auto* values, std::int64_t width, auto first_value) {
      move_field<kAction>(task, Span(values, rows.slot_count * width), width, slot,
                          field_start + number * width, first_value);
      field_start += items.size() * width;
    };
    const Random draws = store.initial.draws_of(rows.first_row + place.row);
    const auto first_weight = [&](std::int64_t column) {
      return store.initial.value_at(draws, rows.first_column + column);
    };
    const auto zero = [](std::int64_t) { return 0.0F; };
    if (rows.fp16) {
      move(rows.weights_at<std::uint16_t>(0), rows.width, first_weight);
    } else {
      move(rows.weights_at<float>(0), rows.width, first_weight);
    }
    move(rows.momentum1, rows.momentum1_width, zero);
    move(rows.exp_avg_sq, rows.exp_avg_sq_width, zero);
  }
}

}  // namespace
}  // namespace whole_rows

void move_rows(GpuQueue& queue, RowAction action, const std::vector<PlacedRows>& stores,
               std::span<float> buffer, float divisor) {
  using namespace whole_rows;
  Launcher gpu(queue);
  std::vector<RowSlot> all_places;
  for (const PlacedRows& part : stores) {
    all_places.insert(all_places.end(), part.places.begin(), part.places.end());
  }
  const Span<const RowSlot> places = gpu.upload(all_places);
  std::vector<ListedStore> listed;
  EndToEnd items;
  std::int64_t value_count = 0;
  std::int64_t place_count = 0;
  for (const PlacedRows& part : stores) {
    const RowAccessor& store = part.store;
    const std::int64_t count = count_of(part.places);
    listed.push_back({store, part.initial, value_count, places.part(place_count, count)});
    place_count += count;
    value_count += items.add(part.is_whole ? store.row_count : count).size() *
                   (store.width + store.momentum1_width + store.exp_avg_sq_width);
  }
  if (action != RowAction::Reset) require_size("values of rows", count_of(buffer), value_count);
  if (items.total() == 0) return;
  auto* kernel = move_whole_rows<RowAction::Reset>;
  if (action == RowAction::Read) kernel = move_whole_rows<RowAction::Read>;
  if (action == RowAction::Write) kernel = move_whole_rows<RowAction::Write>;
  gpu.launch("move_whole_rows", kernel, gpu.grid_for(items.total(), kWarpSize),
             {gpu.upload(listed),
              gpu.upload(items.ranges()),
              items.total(),
              {buffer.data(), count_of(buffer)},
              divisor});
}

}  // namespace shardsim::SHARDSIM_GPU
