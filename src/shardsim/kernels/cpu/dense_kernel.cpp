// The unfused kernel, written to be plainly right. It is what the fused kernel is compared with.

#include <algorithm>
#include <map>
#include <vector>

#include "shardsim/core/half.h"
#include "shardsim/kernels/cpu/lookup_launch.h"
#include "shardsim/kernels/stochastic_rounding.h"
#include "shardsim/kernels/unfused_optimizers.h"

namespace shardsim::cpu {
namespace {

void dense_load(const RowAccessor& store, std::int64_t row, std::span<float> values) {
  const std::int64_t slot = store.slot_of(row);
  if (!store.fp16) {
    std::copy_n(store.weights_at<float>(slot), store.width, values.begin());
    return;
  }
  const auto* halves = store.weights_at<std::uint16_t>(slot);
  std::transform(halves, halves + store.width, values.begin(), from_fp16);
}

void dense_store(const RowAccessor& store, std::int64_t row, const UpdateStep& step,
                 std::span<const float> values) {
  const std::int64_t slot = store.slot_of(row);
  if (!store.fp16) {
    std::copy(values.begin(), values.end(), store.weights_at<float>(slot));
    return;
  }
  const Random draws = store.rounding_of(step.number, row);
  for (std::int64_t c = 0; c < store.width; ++c) {
    store.weights_at<std::uint16_t>(slot)[c] =
        step.optimizer.stochastic_rounding
            ? to_fp16_stochastically(values[c], draws.at(store.first_column + c))
            : to_fp16(values[c]);
  }
}

/// Calls `visit(id, offset)` for each id of the run, with the offset of the id's vector.
template <typename Visit>
void for_each_dense_id(const BagRun& run, const IdArrays& ids, const Visit& visit) {
  for (std::int64_t vector = 0; vector < run.vector_count(); ++vector) {
    const Range bag = ids.ids_of(run, vector);
    for (std::int64_t id = bag.begin; id < bag.end; ++id) {
      visit(id, run.vector_offset + vector * run.vector_stride);
    }
  }
}

void dense_pool(const RowAccessor& store, const BagRun& run, const IdArrays& ids, float* output) {
  for (std::int64_t vector = 0; vector < run.vector_count(); ++vector) {
    std::fill_n(output + run.vector_offset + vector * run.vector_stride, store.width, 0.0F);
  }
  std::vector<float> values(store.width);
  for_each_dense_id(run, ids, [&](std::int64_t id, std::int64_t offset) {
    if (ids.rows[id] == kNoRow) return;
    dense_load(store, ids.rows[id], values);
    const float weight = run.weighted ? ids.weights[id] : 1.0F;
    for (std::int64_t c = 0; c < store.width; ++c) output[offset + c] += weight * values[c];
  });
}

void dense_forward(const LaunchedBatch& batch, float* output) {
  for (const BagRun& run : batch.runs()) {
    dense_pool(batch.accessor(run.store), run, batch.ids(), output);
  }
}

std::map<std::int64_t, std::vector<float>> dense_gradients(const StoreGradients& input) {
  std::map<std::int64_t, std::vector<float>> sums;
  for (const BagRun& run : input.runs) {
    for_each_dense_id(run, input.ids, [&](std::int64_t id, std::int64_t offset) {
      if (input.ids.rows[id] == kNoRow) return;
      std::vector<float>& sum = sums[input.ids.rows[id]];
      sum.resize(input.width);
      const float weight = run.weighted ? input.ids.weights[id] : 1.0F;
      for (std::int64_t c = 0; c < input.width; ++c) sum[c] += weight * input.gradients[offset + c];
    });
  }
  return sums;
}

void dense_update_store(const RowAccessor& store, const StoreGradients& input,
                        const StoreStep& step) {
  std::vector<float> weights(store.width);
  for (auto& [row, gradient] : dense_gradients(input)) {
    for (float& value : gradient) value /= step.gradient_divisor;
    const std::int64_t slot = store.slot_of(row);
    dense_load(store, row, weights);
    const std::span momentum1(store.momentum1_at(slot), store.momentum1_width);
    const std::span exp_avg_sq(store.exp_avg_sq_at(slot), store.exp_avg_sq_width);
    unfused::optimizer_step<unfused::HostFloats>(
        step, {{gradient}, {weights}, {momentum1}, {exp_avg_sq}});
    dense_store(store, row, step, weights);
  }
}

void dense_update(const LaunchedBatch& batch, const float* gradients,
                  std::span<const UpdateStep> steps) {
  for (std::int64_t store = 0; store < batch.store_count(); ++store) {
    if (!batch.uses(store)) continue;
    dense_update_store(batch.accessor(store), batch.gradients_of(store, gradients),
                       with_bias_corrections(steps[store]));
  }
}

std::int64_t dense_row_gradients(const StoreGradients& input, std::int64_t* rows, float* vectors) {
  std::int64_t count = 0;
  for (const auto& [row, gradient] : dense_gradients(input)) {
    rows[count] = row;
    std::copy(gradient.begin(), gradient.end(), vectors + count * input.width);
    ++count;
  }
  return count;
}

void dense_weight_gradients(const RowAccessor& store, const BagRun& run, const IdArrays& ids,
                            const float* gradients, float* result) {
  std::vector<float> values(store.width);
  for_each_dense_id(run, ids, [&](std::int64_t id, std::int64_t offset) {
    result[id] = 0;
    if (ids.rows[id] == kNoRow) return;
    dense_load(store, ids.rows[id], values);
    result[id] = unfused::sum_in_lanes(
        store.width, [&](std::int64_t c) { return values[c] * gradients[offset + c]; });
  });
}

}  // namespace
}  // namespace shardsim::cpu

std::shared_ptr<const shardsim::LookupKernel> shardsim::make_cpu_dense_kernel() {
  return cpu::make_lookup_kernel({.forward = cpu::dense_forward,
                                  .update = cpu::dense_update,
                                  .row_gradients = cpu::dense_row_gradients,
                                  .weight_gradients = cpu::dense_weight_gradients});
}
