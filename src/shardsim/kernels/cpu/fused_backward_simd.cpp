// The fused kernel's loops that visit each row once, with its gradients.

#include "shardsim/kernels/cpu/fused_simd.h"
#include "shardsim/kernels/cpu/simd_targets.h"
#include "shardsim/kernels/stochastic_rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardsim/kernels/cpu/fused_backward_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "shardsim/kernels/cpu/fused_optimizers-inl.h"
#include "shardsim/kernels/cpu/fused_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardsim::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kRowsAhead = 16;

template <bool kIsWeighted>
struct GradientTerms {
  static constexpr bool kWeighted = kIsWeighted;

  const Occurrence* occurrences;
  const float* const* vectors;
  std::int64_t size;
  std::int64_t width;

  [[nodiscard]] static bool present(std::int64_t /*i*/) { return true; }
  [[nodiscard]] const float* vector(std::int64_t i) const { return vectors[occurrences[i].vector]; }
  [[nodiscard]] float weight(std::int64_t i) const { return occurrences[i].weight; }
  template <std::int64_t kColumns>
  HWY_INLINE void look_ahead(std::int64_t i, std::int64_t column) const {
    if (column == 0) prefetch_row(vector(std::min(i + kRowsAhead, size - 1)), width);
  }
};

template <std::int64_t kWidth, bool kWeighted>
HWY_INLINE void sum_row_as(const SortedGradients& gradients, std::int64_t i, std::int64_t width,
                           float* sum) {
  const GradientTerms<kWeighted> terms{gradients.occurrences, gradients.vectors,
                                       gradients.occurrence_count, width};
  const Range summed{i == 0 ? 0 : gradients.rows[i - 1].end, gradients.rows[i].end};
  sum_terms<kWidth>(terms, summed, width, {sum});
}

HWY_NOINLINE void sum_row(const SortedGradients& gradients, std::int64_t i, std::int64_t width,
                          float* sum) {
  if (gradients.weighted) return sum_row_as<0, true>(gradients, i, width, sum);
  sum_row_as<0, false>(gradients, i, width, sum);
}

void sum_gradients(const SortedGradients& gradients, std::int64_t width, float* sums) {
  for (std::int64_t i = 0; i < gradients.row_count; ++i) {
    sum_row(gradients, i, width, sums + i * width);
  }
}

HWY_NOINLINE void store_stochastically(const RowAccessor& store, std::int64_t step_number,
                                       RowSlot place, const float* weights) {
  auto* halves = store.weights_at<std::uint16_t>(place.slot);
  const Random draws = store.rounding_of(step_number, place.row);
  for (std::int64_t c = 0; c < store.width; ++c) {
    halves[c] = to_fp16_stochastically(weights[c], draws.at(store.first_column + c));
  }
}

// A row's gradient never leaves the first-level cache: it is summed, applied and forgotten. With a
// `kWidth`, the gradients are unweighted and fp16 rounds to nearest. The operands are copies
// because vector stores may alias anything, which would force them to be reloaded.
template <std::int64_t kWidth>
HWY_INLINE void update_rows(OptimizerType type, RowAccessor store, SortedGradients gradients,
                            FusedStep step, float* scratch) {
  const std::int64_t width = kWidth == 0 ? store.width : kWidth;
  for (std::int64_t i = 0; i < gradients.row_count; ++i) {
    if (i + kRowsAhead < gradients.row_count) {
      const std::int64_t ahead = gradients.rows[i + kRowsAhead].slot;
      prefetch_weights(store, ahead, width);
      if (type != OptimizerType::Sgd) {
        prefetch_row(store.momentum1_at(ahead), store.momentum1_width);
      }
      if (kWidth == 0 && store.exp_avg_sq_width > 0) {
        prefetch_row(store.exp_avg_sq_at(ahead), store.exp_avg_sq_width);
      }
    }
    if constexpr (kWidth == 0) {
      sum_row(gradients, i, width, scratch);
    } else {
      sum_row_as<kWidth, false>(gradients, i, width, scratch);
    }
    const std::int64_t slot = gradients.rows[i].slot;
    const FusedRow row{.width = width,
                       .g = scratch,
                       .spare = scratch + width,
                       .w = fp32_weights(store, slot, width, scratch + 2 * width),
                       .momentum1 = store.momentum1_at(slot),
                       .exp_avg_sq = store.exp_avg_sq_at(slot)};
    optimizer_step(type, step, row);
    if (!store.fp16) continue;
    if (kWidth == 0 && step.optimizer.stochastic_rounding) {
      store_stochastically(store, step.number, {gradients.row_at(i), slot}, row.w);
    } else {
      narrow_row(row.w, width, store.weights_at<std::uint16_t>(slot));
    }
  }
}

HWY_NOINLINE void update_any(const RowAccessor& store, const SortedGradients& gradients,
                             const FusedStep& step, float* scratch) {
  update_rows<0>(step.optimizer.type, store, gradients, step, scratch);
}

// The optimizers with more state are bound by its traffic and their divisions, at any width.
template <OptimizerType kType>
void update_by(const RowAccessor& store, const SortedGradients& gradients, const FusedStep& step,
               float* scratch) {
  with_common_width(store.width, [&](auto width) HWY_ATTR {
    if constexpr (width == 0) {
      update_any(store, gradients, step, scratch);
    } else {
      update_rows<width>(kType, store, gradients, step, scratch);
    }
  });
}

void update(const RowAccessor& store, const SortedGradients& gradients, const FusedStep& step,
            float* scratch) {
  using enum OptimizerType;
  const OptimizerType type = step.optimizer.type;
  if (!gradients.weighted && !(store.fp16 && step.optimizer.stochastic_rounding)) {
    if (type == Sgd) return update_by<Sgd>(store, gradients, step, scratch);
    if (type == RowwiseAdagrad) return update_by<RowwiseAdagrad>(store, gradients, step, scratch);
  }
  update_any(store, gradients, step, scratch);
}

}  // namespace shardsim::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardsim::cpu {

HWY_EXPORT(sum_gradients);
HWY_EXPORT(update);

void simd_sum_gradients(const SortedGradients& gradients, std::int64_t width, float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_gradients)(gradients, width, sums);
}

void simd_update(const RowAccessor& store, const SortedGradients& gradients, const FusedStep& step,
                 float* scratch) {
  HWY_DYNAMIC_DISPATCH(update)(store, gradients, step, scratch);
}

}  // namespace shardsim::cpu
#endif
