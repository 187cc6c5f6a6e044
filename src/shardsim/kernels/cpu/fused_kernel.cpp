// The part of the fused kernel that is the same on every SIMD target: it turns rows into slots and
// sorts ids, then hands over to the loops of fused_simd.h.

#include <cmath>
#include <vector>

#include "shardsim/core/tuning.h"
#include "shardsim/device/thread_pool.h"
#include "shardsim/kernels/cpu/fused_simd.h"
#include "shardsim/kernels/cpu/lookup_launch.h"
#include "shardsim/kernels/cpu/occurrences.h"
#include "shardsim/kernels/row_memory.h"

namespace shardsim::cpu {
namespace {

/// Aligned, so that two threads' tasks share no cache line.
class alignas(64) TaskScratch {
 public:
  OccurrenceSorter sorter;
  std::vector<std::int64_t> slots;

  float* rows_of_width(std::int64_t width) {
    if (width > width_) {
      rows_ = RowMemory(kScratchRows * width * sizeof(float));
      width_ = width;
    }
    return reinterpret_cast<float*>(rows_.data());
  }

 private:
  RowMemory rows_;
  std::int64_t width_ = 0;
};

/// Belongs to the thread that launches. Scratch goes by task and not by the pool's thread, which
/// would make it grow whenever a thread first drew a large task. Work never yields, so all the
/// ranks and streams on one thread can share it.
struct FusedScratch {
  std::vector<BagRun> forward_tasks;
  std::vector<UpdateTask> update_tasks;
  std::vector<TaskScratch> by_task = std::vector<TaskScratch>(1);
};

FusedScratch& fused_scratch() {
  thread_local FusedScratch scratch;
  return scratch;
}

/// Requires a run with vectors.
SlotRun slot_run_of(const RowAccessor& store, const BagRun& run, const IdArrays& ids,
                    TaskScratch& scratch) {
  const std::int64_t* slots = ids.rows + run.ids.begin;
  if (store.indexed()) {
    std::int64_t* found = scratch_of(scratch.slots, run.ids.size());
    for (std::int64_t i = 0; i < run.ids.size(); ++i) found[i] = store.slot_of(slots[i]);
    slots = found;
  }
  return {.slots = slots,
          .weights = run.weighted && run.ids.size() > 0 ? ids.weights + run.ids.begin : nullptr,
          .id_count = run.ids.size(),
          .offsets = run.pooled ? ids.offsets + run.bags.begin : nullptr,
          .vector_count = run.vector_count(),
          .vector_stride = run.vector_stride};
}

FusedStep fused_step_of(const UpdateStep& step) {
  FusedStep fused{
      .optimizer = step.optimizer, .number = step.number, .divisor = step.gradient_divisor};
  int exponent = 0;
  if (std::frexp(fused.divisor, &exponent) == 0.5F && std::isnormal(1 / fused.divisor)) {
    fused.exact_reciprocal = 1 / fused.divisor;
  }
  if (traits_of(step.optimizer.type).uses.betas) {
    const auto t = static_cast<double>(step.number);
    fused.bias_correction1 = static_cast<float>(1 - std::pow(double{step.optimizer.beta1}, t));
    fused.bias_correction2 = static_cast<float>(1 - std::pow(double{step.optimizer.beta2}, t));
  }
  return fused;
}

CacheUse cache_use_of(const LaunchedBatch& batch) {
  std::int64_t table_bytes = 0;
  std::int64_t output_bytes = 0;
  for (std::int64_t i = 0; i < batch.store_count(); ++i) {
    if (!batch.uses(i)) continue;
    const RowAccessor& store = batch.accessor(i);
    table_bytes += store.slot_count * store.width * (store.fp16 ? 2 : 4);
  }
  for (const BagRun& run : batch.runs()) {
    output_bytes += run.vector_count() * batch.accessor(run.store).width * 4;
  }
  return {.rows_are_near = table_bytes <= tuning().near_table_bytes,
          .streams_output = output_bytes > tuning().cached_output_bytes};
}

template <typename Task, typename Run>
void run_tasks(const std::vector<Task>& tasks, std::int32_t thread_count, const Run& run) {
  std::vector<TaskScratch>& scratch = fused_scratch().by_task;
  if (thread_count > 1) {
    if (scratch.size() < tasks.size()) scratch.resize(tasks.size());
    parallel_for(count_of(tasks), [&, &callers = tuning()](std::int64_t i) {
      const ScopedTuning scope(callers);
      run(tasks[i], scratch[i]);
    });
    return;
  }
  for (const Task& task : tasks) run(task, scratch.front());
}

void fused_forward(const LaunchedBatch& batch, float* output) {
  const std::int32_t thread_count = threads_for(batch);
  const CacheUse cache = cache_use_of(batch);
  std::vector<BagRun>& tasks = fused_scratch().forward_tasks;
  plan_forward(batch, thread_count, tasks);
  run_tasks(tasks, thread_count, [&](const BagRun& run, TaskScratch& scratch) {
    const RowAccessor& store = batch.accessor(run.store);
    simd_pool(store, slot_run_of(store, run, batch.ids(), scratch), cache,
              output + run.vector_offset);
  });
}

void fused_update(const LaunchedBatch& batch, const float* gradients,
                  std::span<const UpdateStep> steps) {
  const std::int32_t thread_count = threads_for(batch);
  std::vector<UpdateTask>& tasks = fused_scratch().update_tasks;
  plan_update(batch, thread_count, tasks);
  run_tasks(tasks, thread_count, [&](const UpdateTask& task, TaskScratch& scratch) {
    const RowAccessor& store = batch.accessor(task.store);
    const SortedGradients sorted =
        scratch.sorter.sort(batch.gradients_of(task.store, gradients), task.share);
    if (store.indexed()) {
      for (std::int64_t i = 0; i < sorted.row_count; ++i) {
        sorted.rows[i].slot = store.slot_of(sorted.row_at(i));
      }
    }
    simd_update(store, sorted, fused_step_of(steps[task.store]),
                scratch.rows_of_width(store.width));
  });
}

std::int64_t fused_row_gradients(const StoreGradients& input, std::int64_t* rows, float* vectors) {
  const SortedGradients sorted = fused_scratch().by_task.front().sorter.sort(input);
  for (std::int64_t i = 0; i < sorted.row_count; ++i) rows[i] = sorted.row_at(i);
  simd_sum_gradients(sorted, input.width, vectors);
  return sorted.row_count;
}

void fused_weight_gradients(const RowAccessor& store, const BagRun& run, const IdArrays& ids,
                            const float* gradients, float* result) {
  if (run.ids.size() == 0) return;
  TaskScratch& scratch = fused_scratch().by_task.front();
  simd_weight_gradients(store, slot_run_of(store, run, ids, scratch), gradients + run.vector_offset,
                        scratch.rows_of_width(store.width), result + run.ids.begin);
}

}  // namespace
}  // namespace shardsim::cpu

std::shared_ptr<const shardsim::LookupKernel> shardsim::make_cpu_fused_kernel() {
  return cpu::make_lookup_kernel({.forward = cpu::fused_forward,
                                  .update = cpu::fused_update,
                                  .row_gradients = cpu::fused_row_gradients,
                                  .weight_gradients = cpu::fused_weight_gradients});
}

std::string shardsim::cpu_simd_target() { return cpu::simd_target_name(); }
