// The unfused kernel, written to be plainly right: its threads never meet, and each moves one float
// at a time. It is what the fused kernel is compared with.

#include <algorithm>

#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"
#include "shardsim/kernels/cuda/lookup/occurrences.cuh"
#include "shardsim/kernels/stochastic_rounding.h"
#include "shardsim/kernels/unfused_optimizers.h"

namespace shardsim::SHARDSIM_GPU::table_lookup {
namespace {

__device__ float dense_load(const RowAccessor& store, std::int64_t slot, std::int64_t column) {
  const std::int64_t i = slot * store.width + column;
  return store.fp16 ? from_fp16(weights_of<std::uint16_t>(store).load(i))
                    : weights_of<float>(store).load(i);
}

__device__ void dense_store(const RowAccessor& store, const StoreStep& step, RowSlot place,
                            std::int64_t column, float value) {
  const std::int64_t i = place.slot * store.width + column;
  if (!store.fp16) return weights_of<float>(store).store(i, value);
  const Random draw = store.rounding_of(step.number, place.row).at(store.first_column + column);
  weights_of<std::uint16_t>(store).store(
      i, step.optimizer.stochastic_rounding ? to_fp16_stochastically(value, draw) : to_fp16(value));
}

__global__ void dense_pool(DeviceBatch batch, std::int64_t element_count, Span<float> output) {
  if (batch.fault.is_raised()) return;
  for (const std::int64_t element : thread_items(element_count)) {
    const RunPlace& run = batch.run_with(&RunPlace::first_element, element);
    const RowAccessor& store = batch.stores[run.store];
    const std::int64_t vector = (element - run.first_element) / store.width;
    const std::int64_t column = (element - run.first_element) % store.width;
    const Range ids{batch.first_id_of(run, vector), batch.first_id_of(run, vector + 1)};
    float sum = 0;
    for (std::int64_t id = ids.begin; id < ids.end; ++id) {
      const std::int64_t slot = slot_of(store, batch.rows.load(id));
      if (slot == kNoRow) continue;
      sum += (run.weighted ? batch.weights.load(id) : 1.0F) * dense_load(store, slot, column);
    }
    output.store(run.vector_offset + vector * run.vector_stride + column, sum);
  }
}

__global__ void dense_products(DeviceBatch batch, std::int64_t id_count,
                               Span<const float> gradients, Span<float> result) {
  if (batch.fault.is_raised()) return;
  for (const std::int64_t position : thread_items(id_count)) {
    const IdPlace place = batch.id_at(position);
    if (!place.run->weighted) continue;
    const RowAccessor& store = batch.stores[place.run->store];
    const std::int64_t slot = slot_of(store, batch.rows.load(place.id));
    result.store(place.id,
                 unfused::sum_in_lanes(slot == kNoRow ? 0 : store.width, [&](std::int64_t c) {
                   return dense_load(store, slot, c) * gradients.load(place.vector_offset + c);
                 }));
  }
}

__device__ float dense_gradient(const SortedRows& sorted, Range occurrences,
                                Span<const float> gradients, std::int64_t column) {
  float total = 0;
  for (std::int64_t first = occurrences.begin; first < occurrences.end;
       first += sorted.chunk_ids()) {
    float chunk = 0;
    for (std::int64_t i = first; i < std::min(first + sorted.chunk_ids(), occurrences.end); ++i) {
      const float weight = sorted.weights.empty() ? 1.0F : sorted.weights.load(i);
      chunk += weight * gradients.load(sorted.vector_offsets.load(i) + column);
    }
    total += chunk;
  }
  return total;
}

/// Where the distinct rows go, as explicit gradients.
struct DenseLists {
  SortedRows sorted;
  Span<const RowAccessor> stores;
  Span<const std::int64_t> first_rows;
  Span<const GradientList> lists;

  [[nodiscard]] __device__ std::int64_t place_of(std::int64_t i, std::int64_t store) const {
    return i - first_rows.load(store - sorted.stores.begin);
  }
};

__global__ void dense_sum_rows(DenseLists out, Span<const float> gradients) {
  for (std::int64_t store = out.sorted.stores.begin; store < out.sorted.stores.end; ++store) {
    const std::int64_t width = out.stores[store].width;
    const GradientList list = out.lists.load(store);
    const Range rows{out.first_rows.load(store - out.sorted.stores.begin),
                     out.first_rows.load(store - out.sorted.stores.begin + 1)};
    for (const std::int64_t i : thread_items(rows.size())) {
      list.rows.store(i, out.sorted.row_at(rows.begin + i).row);
    }
    for (const std::int64_t i : thread_items(rows.size() * width)) {
      const Range occurrences = out.sorted.row_at(rows.begin + i / width).occurrences;
      list.vectors.store(i, dense_gradient(out.sorted, occurrences, gradients, i % width));
    }
  }
}

/// `copies` has room for the widest row for each thread.
__global__ void dense_step_rows(DenseLists in, Span<const StoreStep> steps, Span<float> copies,
                                LateFault fault) {
  if (fault.is_raised()) return;
  const std::int64_t thread = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  for (const std::int64_t i : thread_items(in.sorted.row_count())) {
    const std::int64_t number = in.sorted.row_at(i).store;
    const RowAccessor& store = in.stores[number];
    const StoreStep& step = steps[number];
    const GradientList list = in.lists.load(number);
    const std::int64_t place = in.place_of(i, number);
    const RowSlot row{list.rows.load(place), slot_of(store, list.rows.load(place))};
    const unfused::Row<Span<float>> values{.g = list.vectors.part(place * store.width, store.width),
                                           .w = copies.part(thread * in.sorted.widest, store.width),
                                           .m = momentum1_of(store, row.slot),
                                           .v = exp_avg_sq_of(store, row.slot)};
    for (std::int64_t c = 0; c < store.width; ++c) {
      values.g.store(c, values.g.load(c) / step.gradient_divisor);
      values.w.store(c, dense_load(store, row.slot, c));
    }
    unfused::optimizer_step(step, values);
    for (std::int64_t c = 0; c < store.width; ++c) {
      dense_store(store, step, row, c, values.w.load(c));
    }
  }
}

DenseLists dense_lists(Launcher& gpu, const PlacedBatch& batch, const SortedRows& sorted,
                       Span<const float> gradients, Span<const GradientList> lists) {
  const DenseLists out{sorted, batch.device.stores, first_rows_of(gpu, sorted), lists};
  gpu.launch("dense_sum_rows", dense_sum_rows,
             gpu.grid_for((sorted.rows.size() - 1) * std::max<std::int64_t>(sorted.widest, 1)), out,
             gradients);
  return out;
}

void dense_forward(Launcher& gpu, const PlacedBatch& batch, Span<float> output) {
  const std::int64_t count = batch.totals().first_element;
  check_batch(gpu, batch);
  gpu.launch("dense_pool", dense_pool, gpu.grid_for(count), batch.device, count, output);
}

void dense_update(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                  Span<const StoreStep> steps) {
  if (batch.totals().first_id == 0) return check_batch(gpu, batch);
  std::vector<GradientList> room;
  room.reserve(batch.stores.size());
  for (std::size_t i = 0; i < batch.stores.size(); ++i) {
    const std::int64_t count = std::min(batch.id_counts[i], batch.stores[i].row_count);
    room.push_back(
        {gpu.scratch<std::int64_t>(count), gpu.scratch<float>(count * batch.stores[i].width)});
  }
  const Span<const GradientList> lists = gpu.upload(room);
  for (const SortedRows& sorted : sort_rows(gpu, batch)) {
    const DenseLists sums = dense_lists(gpu, batch, sorted, gradients, lists);
    const Grid grid = grid_for_rows(gpu, sorted, 1, true);
    gpu.launch("dense_step_rows", dense_step_rows, grid, sums, steps,
               gpu.scratch<float>(grid.blocks * grid.threads * sorted.widest), batch.device.fault);
  }
}

void dense_row_gradients(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                         const std::vector<GradientList>& results) {
  const Span<const GradientList> lists = gpu.upload(results);
  for (const SortedRows& sorted : sort_rows(gpu, batch)) {
    const DenseLists sums = dense_lists(gpu, batch, sorted, gradients, lists);
    pad_lists(gpu, sorted, sums.first_rows, results, lists);
  }
}

void dense_weight_gradients(Launcher& gpu, const PlacedBatch& batch, Span<const float> gradients,
                            Span<float> result) {
  const std::int64_t count = batch.totals().first_id;
  check_batch(gpu, batch);
  gpu.launch("dense_products", dense_products, gpu.grid_for(count), batch.device, count, gradients,
             result);
}

}  // namespace
}  // namespace shardsim::SHARDSIM_GPU::table_lookup

std::shared_ptr<const shardsim::LookupKernel> shardsim::SHARDSIM_GPU::make_dense_kernel() {
  using namespace table_lookup;
  return make_lookup_kernel({.forward = dense_forward,
                             .update = dense_update,
                             .row_gradients = dense_row_gradients,
                             .weight_gradients = dense_weight_gradients});
}
