// The optimizers on one row, built once for each SIMD target. docs/sharding.md names the
// variables and gives the order of every operation, which the dense kernel must match bit for bit.

#if defined(SHARDSIM_FUSED_OPTIMIZERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDSIM_FUSED_OPTIMIZERS_INL_H
#undef SHARDSIM_FUSED_OPTIMIZERS_INL_H
#else
#define SHARDSIM_FUSED_OPTIMIZERS_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#include "shardsim/kernels/cpu/fused_rows-inl.h"
#include "shardsim/kernels/cpu/fused_simd.h"

HWY_BEFORE_NAMESPACE();
namespace shardsim::cpu::HWY_NAMESPACE {

struct FusedRow {
  std::int64_t width;
  float* g;      ///< The summed gradient, in scratch memory.
  float* spare;  ///< Scratch memory.
  float* w;
  float* momentum1;
  float* exp_avg_sq;
};

/// out = a × x + b × y. Multiplying by 1 and negating are exact, so it also serves for x − b × y.
HWY_INLINE void combine(float a, const float* x, float b, const float* y, std::int64_t width,
                        float* out) {
  for_columns(width, [=](auto d, std::int64_t c) HWY_ATTR {
    const auto first = hn::Mul(hn::Set(d, a), load(d, x + c));
    hn::StoreU(hn::Add(first, hn::Mul(hn::Set(d, b), load(d, y + c))), d, out + c);
  });
}

HWY_INLINE void scale(float factor, float* x, std::int64_t width) {
  for_columns(width, [=](auto d, std::int64_t c) HWY_ATTR {
    hn::StoreU(hn::Mul(load(d, x + c), hn::Set(d, factor)), d, x + c);
  });
}

HWY_INLINE float norm(const float* x, std::int64_t width) { return std::sqrt(dot(x, x, width)); }

HWY_INLINE float mean_square(const float* x, std::int64_t width) {
  return dot(x, x, width) / static_cast<float>(width);
}

HWY_INLINE void divide_gradient(const FusedStep& step, float* g, std::int64_t width) {
  if (step.divisor == 1) return;
  if (step.exact_reciprocal != 0) return scale(step.exact_reciprocal, g, width);
  for_columns(width, [g, divisor = step.divisor](auto d, std::int64_t c) HWY_ATTR {
    hn::StoreU(hn::Div(load(d, g + c), hn::Set(d, divisor)), d, g + c);
  });
}

HWY_INLINE void adagrad(const OptimizerConfig& config, const FusedRow& row) {
  const float rate = config.learning_rate;
  const float eps = config.eps;
  for_columns(row.width, [=](auto d, std::int64_t c) HWY_ATTR {
    const auto g = load(d, row.g + c);
    const auto s = hn::Add(load(d, row.momentum1 + c), hn::Mul(g, g));
    const auto change =
        hn::Div(hn::Mul(hn::Set(d, rate), g), hn::Add(hn::Sqrt(s), hn::Set(d, eps)));
    hn::StoreU(s, d, row.momentum1 + c);
    hn::StoreU(hn::Sub(load(d, row.w + c), change), d, row.w + c);
  });
}

HWY_INLINE void rowwise_adagrad(const OptimizerConfig& config, const FusedRow& row) {
  const WeightDecayMode mode = config.weight_decay_mode;
  const float* h = row.g;
  if (mode == WeightDecayMode::L2) {
    combine(1, row.g, config.weight_decay, row.w, row.width, row.spare);
    h = row.spare;
  }
  *row.momentum1 += mean_square(h, row.width);
  const float k = config.learning_rate / (std::sqrt(*row.momentum1) + config.eps);
  const float decay_rate = mode == WeightDecayMode::L2 ? k : config.learning_rate;
  const float keep = mode == WeightDecayMode::None ? 1 : 1 - decay_rate * config.weight_decay;
  combine(keep, row.w, -k, row.g, row.width, row.w);
  if (config.max_norm > 0) {
    const float length = norm(row.w, row.width);
    if (length > config.max_norm) scale(config.max_norm / length, row.w, row.width);
  }
}

/// Advances both moments, and replaces g with r.
HWY_INLINE void adam_direction(const FusedStep& step, bool per_row, const FusedRow& row) {
  const float beta1 = step.optimizer.beta1;
  const float beta2 = step.optimizer.beta2;
  const float eps = step.optimizer.eps;
  const float decay = step.optimizer.weight_decay;
  const float correction1 = step.bias_correction1;
  const float correction2 = step.bias_correction2;
  float row_denominator = 0;
  if (per_row) {
    *row.exp_avg_sq = beta2 * *row.exp_avg_sq + (1 - beta2) * mean_square(row.g, row.width);
    row_denominator = std::sqrt(*row.exp_avg_sq / correction2) + eps;
  }
  for_columns(row.width, [=](auto d, std::int64_t c) HWY_ATTR {
    const auto g = load(d, row.g + c);
    const auto m = hn::Add(hn::Mul(hn::Set(d, beta1), load(d, row.momentum1 + c)),
                           hn::Mul(hn::Set(d, 1 - beta1), g));
    hn::StoreU(m, d, row.momentum1 + c);
    auto denominator = hn::Set(d, row_denominator);
    if (!per_row) {
      const auto v = hn::Add(hn::Mul(hn::Set(d, beta2), load(d, row.exp_avg_sq + c)),
                             hn::Mul(hn::Set(d, 1 - beta2), hn::Mul(g, g)));
      hn::StoreU(v, d, row.exp_avg_sq + c);
      denominator = hn::Add(hn::Sqrt(hn::Div(v, hn::Set(d, correction2))), hn::Set(d, eps));
    }
    const auto ratio = hn::Div(hn::Div(m, hn::Set(d, correction1)), denominator);
    hn::StoreU(hn::Add(ratio, hn::Mul(hn::Set(d, decay), load(d, row.w + c))), d, row.g + c);
  });
}

HWY_INLINE void lars(const OptimizerConfig& config, const FusedRow& row) {
  const float weight_norm = norm(row.w, row.width);
  const float denominator = norm(row.g, row.width) + config.weight_decay * weight_norm;
  const float a =
      denominator == 0 ? 0 : config.learning_rate * config.eta * weight_norm / denominator;
  combine(1, row.g, config.weight_decay, row.w, row.width, row.g);
  combine(config.momentum, row.momentum1, a, row.g, row.width, row.momentum1);
  combine(1, row.w, -1, row.momentum1, row.width, row.w);
}

/// `type` is the step's. Where it is a constant, the other optimizers' code drops out.
HWY_INLINE void optimizer_step(OptimizerType type, const FusedStep& step, const FusedRow& row) {
  using enum OptimizerType;
  divide_gradient(step, row.g, row.width);
  switch (type) {
    case RowwiseAdagrad:
      return rowwise_adagrad(step.optimizer, row);
    case Adagrad:
      return adagrad(step.optimizer, row);
    case Lars:
      return lars(step.optimizer, row);
    case Sgd:
    case Adam:
    case PartialRowwiseAdam:
    case Lamb:
    case PartialRowwiseLamb:
      break;
  }

  // The others all end in w − rate × direction.
  float rate = step.optimizer.learning_rate;
  if (type != Sgd) {
    adam_direction(step, type == PartialRowwiseAdam || type == PartialRowwiseLamb, row);
  }
  if (type == Lamb || type == PartialRowwiseLamb) {
    const float direction_norm = norm(row.g, row.width);
    if (direction_norm == 0) return;
    rate *= norm(row.w, row.width) / direction_norm;
  }
  combine(1, row.w, -rate, row.g, row.width, row.w);
}

}  // namespace shardsim::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
