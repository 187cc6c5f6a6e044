#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "shardsim/kernels/lookup_work.h"

#ifdef __CUDACC__
#define SHARDSIM_DEVICE __device__
#define SHARDSIM_UNROLL _Pragma("unroll")
#else
#define SHARDSIM_DEVICE
#define SHARDSIM_UNROLL
#endif

// The optimizers as plain loops over one row, for the unfused kernels of the CPU and of a GPU. The
// fused kernels have their own code, which must match the order of these operations bit for bit.
namespace shardsim::unfused {

/// Gives host memory the accessors of a kernel's Span.
struct HostFloats {
  std::span<float> values;

  [[nodiscard]] std::int64_t size() const { return count_of(values); }
  [[nodiscard]] float load(std::int64_t i) const { return values[i]; }
  void store(std::int64_t i, float value) const { values[i] = value; }
};

/// Column c adds to lane c mod 16, and the lanes are then folded in halves.
template <typename TermOf>
SHARDSIM_DEVICE float sum_in_lanes(std::int64_t width, TermOf term_of) {
  constexpr int kLanes = 16;
  float lanes[kLanes] = {};
  for (std::int64_t first = 0; first < width; first += kLanes) {
    SHARDSIM_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      if (first + lane < width) lanes[lane] += term_of(first + lane);
    }
  }
  SHARDSIM_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    SHARDSIM_UNROLL
    for (int lane = 0; lane < kLanes / 2; ++lane) {
      if (lane < half) lanes[lane] += lanes[lane + half];
    }
  }
  return lanes[0];
}

template <typename Floats>
SHARDSIM_DEVICE float sum_of_squares(Floats x) {
  return sum_in_lanes(x.size(), [&](std::int64_t c) { return x.load(c) * x.load(c); });
}

/// The gradient, which has been divided already and which a step may overwrite, the weights in
/// fp32, and the two states. `Floats` has `size`, `load` and `store`.
template <typename Floats>
struct Row {
  Floats g;
  Floats w;
  Floats m;
  Floats v;

  [[nodiscard]] SHARDSIM_DEVICE std::int64_t width() const { return g.size(); }
  /// w ← keep × w − rate × g
  SHARDSIM_DEVICE void descend(float keep, float rate) const {
    for (std::int64_t c = 0; c < width(); ++c) w.store(c, keep * w.load(c) - rate * g.load(c));
  }
};

template <typename Floats>
SHARDSIM_DEVICE void adagrad(const OptimizerConfig& config, const Row<Floats>& row) {
  for (std::int64_t c = 0; c < row.width(); ++c) {
    const float g = row.g.load(c);
    const float s = row.m.load(c) + g * g;
    row.m.store(c, s);
    row.w.store(c, row.w.load(c) - config.learning_rate * g / (std::sqrt(s) + config.eps));
  }
}

template <typename Floats>
SHARDSIM_DEVICE void rowwise_adagrad(const OptimizerConfig& config, const Row<Floats>& row) {
  const bool l2 = config.weight_decay_mode == WeightDecayMode::L2;
  const float squares = sum_in_lanes(row.width(), [&](std::int64_t c) {
    const float h = l2 ? row.g.load(c) + config.weight_decay * row.w.load(c) : row.g.load(c);
    return h * h;
  });
  row.m.store(0, row.m.load(0) + squares / static_cast<float>(row.width()));
  const float k = config.learning_rate / (std::sqrt(row.m.load(0)) + config.eps);
  const bool decoupled = config.weight_decay_mode == WeightDecayMode::Decouple;
  const float decay = (l2 ? k : config.learning_rate) * config.weight_decay;
  row.descend(l2 || decoupled ? 1 - decay : 1, k);

  const float norm = config.max_norm > 0 ? std::sqrt(sum_of_squares(row.w)) : 0;
  if (config.max_norm > 0 && norm > config.max_norm) {
    for (std::int64_t c = 0; c < row.width(); ++c) {
      row.w.store(c, row.w.load(c) * (config.max_norm / norm));
    }
  }
}

/// Advances both moments, and replaces g with r.
template <typename Floats>
SHARDSIM_DEVICE void adam_direction(const StoreStep& step, const Row<Floats>& row) {
  const OptimizerConfig& config = step.optimizer;
  // In a row of one column, a state per row and a state per element are the same.
  const bool per_row = row.v.size() != row.width();
  for (std::int64_t c = 0; c < row.v.size(); ++c) {
    const float square = per_row ? sum_of_squares(row.g) / static_cast<float>(row.width())
                                 : row.g.load(c) * row.g.load(c);
    row.v.store(c, config.beta2 * row.v.load(c) + (1 - config.beta2) * square);
  }
  for (std::int64_t c = 0; c < row.width(); ++c) {
    row.m.store(c, config.beta1 * row.m.load(c) + (1 - config.beta1) * row.g.load(c));
    const float m_hat = row.m.load(c) / step.bias_correction1;
    const float v_hat = row.v.load(per_row ? 0 : c) / step.bias_correction2;
    row.g.store(c, m_hat / (std::sqrt(v_hat) + config.eps) + config.weight_decay * row.w.load(c));
  }
}

template <typename Floats>
SHARDSIM_DEVICE void lamb(const StoreStep& step, const Row<Floats>& row) {
  adam_direction(step, row);
  const float direction_norm = std::sqrt(sum_of_squares(row.g));
  if (direction_norm == 0) return;
  row.descend(1,
              step.optimizer.learning_rate * (std::sqrt(sum_of_squares(row.w)) / direction_norm));
}

template <typename Floats>
SHARDSIM_DEVICE void lars(const OptimizerConfig& config, const Row<Floats>& row) {
  const float norm = std::sqrt(sum_of_squares(row.w));
  const float denominator = std::sqrt(sum_of_squares(row.g)) + config.weight_decay * norm;
  const float a = denominator == 0 ? 0 : config.learning_rate * config.eta * norm / denominator;
  for (std::int64_t c = 0; c < row.width(); ++c) {
    const float w = row.w.load(c);
    row.m.store(c, config.momentum * row.m.load(c) + a * (row.g.load(c) + config.weight_decay * w));
    row.w.store(c, w - row.m.load(c));
  }
}

template <typename Floats>
SHARDSIM_DEVICE void optimizer_step(const StoreStep& step, const Row<Floats>& row) {
  switch (step.optimizer.type) {
    case OptimizerType::Sgd:
      return row.descend(1, step.optimizer.learning_rate);
    case OptimizerType::Adagrad:
      return adagrad(step.optimizer, row);
    case OptimizerType::RowwiseAdagrad:
      return rowwise_adagrad(step.optimizer, row);
    case OptimizerType::Adam:
    case OptimizerType::PartialRowwiseAdam:
      adam_direction(step, row);
      return row.descend(1, step.optimizer.learning_rate);
    case OptimizerType::Lamb:
    case OptimizerType::PartialRowwiseLamb:
      return lamb(step, row);
    case OptimizerType::Lars:
      return lars(step.optimizer, row);
  }
}

}  // namespace shardsim::unfused

#undef SHARDSIM_DEVICE
#undef SHARDSIM_UNROLL
