#include "shardsim/kernels/cpu/fused_simd.h"

#include <cmath>

#include "shardsim/kernels/stochastic_rounding.h"

// The sums are arrays of vectors, which targets with run-time vector sizes do not allow.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardsim/kernels/cpu/fused_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "shardsim/kernels/cpu/fused_optimizers-inl.h"
#include "shardsim/kernels/cpu/fused_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardsim::cpu::HWY_NAMESPACE {

template <typename Weight, bool kIsWeighted>
struct TableTerms {
  static constexpr bool kWeighted = kIsWeighted;
  static constexpr std::int64_t kLookAhead = 16;

  const Weight* table;
  std::int64_t width;
  const std::int64_t* slots;
  const float* weights;
  std::int64_t size;

  [[nodiscard]] bool present(std::int64_t i) const { return slots[i] != kNoRow; }
  [[nodiscard]] const Weight* vector(std::int64_t i) const { return table + slots[i] * width; }
  [[nodiscard]] float weight(std::int64_t i) const { return weights[i]; }
};

template <bool kIsWeighted>
struct GradientTerms {
  static constexpr bool kWeighted = kIsWeighted;
  static constexpr std::int64_t kLookAhead = 8;

  const Occurrence* occurrences;
  const float* const* vectors;
  std::int64_t size;

  [[nodiscard]] static bool present(std::int64_t /*i*/) { return true; }
  [[nodiscard]] const float* vector(std::int64_t i) const { return vectors[occurrences[i].vector]; }
  [[nodiscard]] float weight(std::int64_t i) const { return occurrences[i].weight; }
};

HWY_INLINE Range ids_of(const std::int64_t* offsets, std::int64_t vector) {
  if (offsets == nullptr) return {vector, vector + 1};
  return {offsets[vector] - offsets[0], offsets[vector + 1] - offsets[0]};
}

// `run` is a copy because vector stores may alias anything, which would force it to be reloaded.
template <typename Weight, bool kWeighted>
HWY_NOINLINE void pool_as(const RowAccessor& store, SlotRun run, float* vectors) {
  const TableTerms<Weight, kWeighted> terms{store.weights_at<Weight>(0), store.width, run.slots,
                                            run.weights, run.id_count};
  for (std::int64_t i = 0; i < run.vector_count; ++i) {
    sum_terms(terms, ids_of(run.offsets, i), terms.width, vectors + i * run.vector_stride);
  }
}

void pool(const RowAccessor& store, const SlotRun& run, float* vectors) {
  if (run.weights != nullptr) {
    (store.fp16 ? pool_as<std::uint16_t, true> : pool_as<float, true>)(store, run, vectors);
  } else {
    (store.fp16 ? pool_as<std::uint16_t, false> : pool_as<float, false>)(store, run, vectors);
  }
}

HWY_INLINE void prefetch_weights(const RowAccessor& store, std::int64_t slot) {
  if (store.fp16) return prefetch(store.weights_at<std::uint16_t>(slot), store.width);
  prefetch(store.weights_at<float>(slot), store.width);
}

/// The weights in place, or those of an fp16 store widened into `scratch`.
HWY_INLINE float* fp32_weights(const RowAccessor& store, std::int64_t slot, float* scratch) {
  if (!store.fp16) return store.weights_at<float>(slot);
  widen_row(store.weights_at<std::uint16_t>(slot), store.width, scratch);
  return scratch;
}

inline constexpr std::int64_t kRowLookAhead = 8;

void weight_gradients(const RowAccessor& store, const SlotRun& run, const float* vectors,
                      float* scratch, float* result) {
  for (std::int64_t vector = 0; vector < run.vector_count; ++vector) {
    const float* gradient = vectors + vector * run.vector_stride;
    const Range ids = ids_of(run.offsets, vector);
    for (std::int64_t i = ids.begin; i < ids.end; ++i) {
      const std::int64_t ahead = i + kRowLookAhead;
      if (ahead < run.id_count && run.slots[ahead] != kNoRow) {
        prefetch_weights(store, run.slots[ahead]);
      }
      const std::int64_t slot = run.slots[i];
      result[i] =
          slot == kNoRow ? 0 : dot(fp32_weights(store, slot, scratch), gradient, store.width);
    }
  }
}

template <bool kWeighted>
HWY_NOINLINE void sum_row_as(const SortedGradients& gradients, Range summed, std::int64_t width,
                             float* sum) {
  const GradientTerms<kWeighted> terms{gradients.occurrences, gradients.vectors,
                                       gradients.occurrence_count};
  sum_terms(terms, summed, width, sum);
}

HWY_INLINE void sum_row(const SortedGradients& gradients, std::int64_t i, std::int64_t width,
                        float* sum) {
  const Range summed{i == 0 ? 0 : gradients.rows[i - 1].end, gradients.rows[i].end};
  if (gradients.weighted) return sum_row_as<true>(gradients, summed, width, sum);
  sum_row_as<false>(gradients, summed, width, sum);
}

void sum_gradients(const SortedGradients& gradients, std::int64_t width, float* sums) {
  for (std::int64_t i = 0; i < gradients.row_count; ++i) {
    sum_row(gradients, i, width, sums + i * width);
  }
}

HWY_INLINE void store_fp16(const RowAccessor& store, const FusedStep& step, RowSlot place,
                           const float* weights) {
  auto* halves = store.weights_at<std::uint16_t>(place.slot);
  if (!step.optimizer.stochastic_rounding) return narrow_row(weights, store.width, halves);
  const Random draws = store.rounding_of(step.number, place.row);
  for (std::int64_t c = 0; c < store.width; ++c) {
    halves[c] = to_fp16_stochastically(weights[c], draws.at(store.first_column + c));
  }
}

// A row's gradient never leaves the first-level cache: it is summed, applied and forgotten.
void update(const RowAccessor& store, const SortedGradients& gradients, const FusedStep& step,
            float* scratch) {
  const std::int64_t width = store.width;
  for (std::int64_t i = 0; i < gradients.row_count; ++i) {
    if (i + kRowLookAhead < gradients.row_count) {
      const std::int64_t ahead = gradients.rows[i + kRowLookAhead].slot;
      prefetch_weights(store, ahead);
      prefetch(store.momentum1_at(ahead), store.momentum1_width);
      prefetch(store.exp_avg_sq_at(ahead), store.exp_avg_sq_width);
    }
    sum_row(gradients, i, width, scratch);
    const std::int64_t slot = gradients.rows[i].slot;
    const FusedRow row{.width = width,
                       .g = scratch,
                       .spare = scratch + width,
                       .w = fp32_weights(store, slot, scratch + 2 * width),
                       .momentum1 = store.momentum1_at(slot),
                       .exp_avg_sq = store.exp_avg_sq_at(slot)};
    optimizer_step(step, row);
    if (store.fp16) store_fp16(store, step, {gradients.row_at(i), slot}, row.w);
  }
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace shardsim::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardsim::cpu {

HWY_EXPORT(pool);
HWY_EXPORT(weight_gradients);
HWY_EXPORT(sum_gradients);
HWY_EXPORT(update);
HWY_EXPORT(target_name);

void simd_pool(const RowAccessor& store, const SlotRun& run, float* vectors) {
  HWY_DYNAMIC_DISPATCH(pool)(store, run, vectors);
}

void simd_weight_gradients(const RowAccessor& store, const SlotRun& run, const float* vectors,
                           float* scratch, float* result) {
  HWY_DYNAMIC_DISPATCH(weight_gradients)(store, run, vectors, scratch, result);
}

void simd_sum_gradients(const SortedGradients& gradients, std::int64_t width, float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_gradients)(gradients, width, sums);
}

void simd_update(const RowAccessor& store, const SortedGradients& gradients, const FusedStep& step,
                 float* scratch) {
  HWY_DYNAMIC_DISPATCH(update)(store, gradients, step, scratch);
}

const char* simd_target_name() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace shardsim::cpu
#endif
