#include "shardsim/kernels/cuda/whole_rows.cuh"

#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace whole_rows {
namespace {

enum class RowAction : std::uint8_t { Reset, Read, Write };

struct ListedStore {
  RowAccessor rows;
  InitialWeights initial;
  std::int64_t first_value;  ///< In the buffer.
};

struct RowTask {
  Span<const ListedStore> stores;
  Span<const Range> items;
  Span<const std::int64_t> rows;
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
  for (const std::int64_t item : warp_items(task.rows.size())) {
    const std::int64_t index = range_index(task.items, item);
    const Range items = task.items.load(index);
    const ListedStore store = task.stores.load(index);
    const RowAccessor& rows = store.rows;
    const std::int64_t row = task.rows.load(item);
    const std::int64_t slot = rows.slot_of(row);
    if (slot == kNoRow && kAction != RowAction::Read) continue;

    std::int64_t field_start = store.first_value;
    const auto move = [&](auto* values, std::int64_t width, auto first_value) {
      move_field<kAction>(task, Span(values, rows.slot_count * width), width, slot,
                          field_start + (item - items.begin) * width, first_value);
      field_start += items.size() * width;
    };
    const Random draws = store.initial.draws_of(rows.first_row + row);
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

template <RowAction kAction>
void launch_on_rows(Launcher& gpu, const std::vector<StoreRows>& stores, Span<float> buffer,
                    float divisor) {
  std::vector<ListedStore> listed;
  std::vector<std::int64_t> rows;
  EndToEnd items;
  std::int64_t value_count = 0;
  for (const StoreRows& part : stores) {
    RowStore& store = *part.store;
    for (const std::int64_t row : part.rows) {
      require_within("rows of a shard", {row, row + 1}, store.row_count());
    }
    if (kAction == RowAction::Write && store.sparse()) {
      gpu.wait();
      store.hold(part.rows);
    }
    listed.push_back({store.accessor(), store.initial_weights(), value_count});
    rows.insert(rows.end(), part.rows.begin(), part.rows.end());
    value_count += items.add(count_of(part.rows)).size() *
                   (store.width() + store.momentum1_width() + store.exp_avg_sq_width());
  }
  if (kAction != RowAction::Reset) require_size("values of rows", buffer.size(), value_count);
  if (rows.empty()) return;
  gpu.launch("move_whole_rows", move_whole_rows<kAction>, gpu.grid_for(items.total(), kWarpSize),
             {gpu.upload(listed), gpu.upload(items.ranges()), gpu.upload(rows), buffer, divisor});
}

}  // namespace
}  // namespace whole_rows

void reset_rows(Launcher& gpu, const std::vector<StoreRows>& stores) {
  whole_rows::launch_on_rows<whole_rows::RowAction::Reset>(gpu, stores, {}, 1);
}

void read_rows(Launcher& gpu, const std::vector<StoreRows>& stores, Span<float> buffer) {
  whole_rows::launch_on_rows<whole_rows::RowAction::Read>(gpu, stores, buffer, 1);
}

void write_rows(Launcher& gpu, const std::vector<StoreRows>& stores, Span<float> buffer,
                float divisor) {
  whole_rows::launch_on_rows<whole_rows::RowAction::Write>(gpu, stores, buffer, divisor);
}

}  // namespace shardsim::SHARDSIM_GPU
