#pragma once

#include <cmath>
#include <cstdint>

#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"

// The optimizers of docs/optimizers.md as plain loops, by one thread for each row.
namespace shardsim::SHARDSIM_GPU::table_lookup {

/// Column c adds to lane c mod 16, and the lanes are then folded in halves.
template <typename TermOf>
__device__ float dense_sum(std::int64_t width, TermOf term_of) {
  constexpr int kLanes = 16;
  float lanes[kLanes] = {};
  for (std::int64_t first = 0; first < width; first += kLanes) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (first + lane < width) lanes[lane] += term_of(first + lane);
    }
  }
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma unroll
    for (int lane = 0; lane < kLanes / 2; ++lane) {
      if (lane < half) lanes[lane] += lanes[lane + half];
    }
  }
  return lanes[0];
}

__device__ inline float dense_squares(Span<float> x) {
  return dense_sum(x.size(), [&](std::int64_t c) { return x.load(c) * x.load(c); });
}

/// `g` and `w` are copies, which a step may change.
struct DenseRow {
  Span<float> g;
  Span<float> w;
  Span<float> m;
  Span<float> v;

  [[nodiscard]] __device__ std::int64_t width() const { return g.size(); }
  /// w ← keep × w − rate × g
  __device__ void descend(float keep, float rate) const {
    for (std::int64_t c = 0; c < width(); ++c) w.store(c, keep * w.load(c) - rate * g.load(c));
  }
};

__device__ inline void dense_adagrad(const OptimizerConfig& config, const DenseRow& row) {
  for (std::int64_t c = 0; c < row.width(); ++c) {
    const float g = row.g.load(c);
    const float s = row.m.load(c) + g * g;
    row.m.store(c, s);
    row.w.store(c, row.w.load(c) - config.learning_rate * g / (std::sqrt(s) + config.eps));
  }
}

__device__ inline void dense_rowwise_adagrad(const OptimizerConfig& config, const DenseRow& row) {
  const bool l2 = config.weight_decay_mode == WeightDecayMode::L2;
  const float squares = dense_sum(row.width(), [&](std::int64_t c) {
    const float h = l2 ? row.g.load(c) + config.weight_decay * row.w.load(c) : row.g.load(c);
    return h * h;
  });
  row.m.store(0, row.m.load(0) + squares / static_cast<float>(row.width()));
  const float k = config.learning_rate / (std::sqrt(row.m.load(0)) + config.eps);
  const bool decoupled = config.weight_decay_mode == WeightDecayMode::Decouple;
  const float decay = (l2 ? k : config.learning_rate) * config.weight_decay;
  row.descend(l2 || decoupled ? 1 - decay : 1, k);

  const float norm = config.max_norm > 0 ? std::sqrt(dense_squares(row.w)) : 0;
  if (config.max_norm > 0 && norm > config.max_norm) {
    for (std::int64_t c = 0; c < row.width(); ++c) {
      row.w.store(c, row.w.load(c) * (config.max_norm / norm));
    }
  }
}

/// Advances both moments, and replaces g with r.
__device__ inline void dense_adam_direction(const StoreStep& step, const DenseRow& row) {
  const OptimizerConfig& config = step.optimizer;
  const bool per_row = config.type == OptimizerType::PartialRowwiseAdam ||
                       config.type == OptimizerType::PartialRowwiseLamb;
  for (std::int64_t c = 0; c < row.v.size(); ++c) {
    const float square = per_row ? dense_squares(row.g) / static_cast<float>(row.width())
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

__device__ inline void dense_lamb(const StoreStep& step, const DenseRow& row) {
  dense_adam_direction(step, row);
  const float direction_norm = std::sqrt(dense_squares(row.g));
  if (direction_norm == 0) return;
  row.descend(1, step.optimizer.learning_rate * (std::sqrt(dense_squares(row.w)) / direction_norm));
}

__device__ inline void dense_lars(const OptimizerConfig& config, const DenseRow& row) {
  const float norm = std::sqrt(dense_squares(row.w));
  const float denominator = std::sqrt(dense_squares(row.g)) + config.weight_decay * norm;
  const float a = denominator == 0 ? 0 : config.learning_rate * config.eta * norm / denominator;
  for (std::int64_t c = 0; c < row.width(); ++c) {
    const float w = row.w.load(c);
    row.m.store(c, config.momentum * row.m.load(c) + a * (row.g.load(c) + config.weight_decay * w));
    row.w.store(c, w - row.m.load(c));
  }
}

__device__ inline void dense_optimizer_step(const StoreStep& step, const DenseRow& row) {
  switch (step.optimizer.type) {
    case OptimizerType::Sgd:
      return row.descend(1, step.optimizer.learning_rate);
    case OptimizerType::Adagrad:
      return dense_adagrad(step.optimizer, row);
    case OptimizerType::RowwiseAdagrad:
      return dense_rowwise_adagrad(step.optimizer, row);
    case OptimizerType::Adam:
    case OptimizerType::PartialRowwiseAdam:
      dense_adam_direction(step, row);
      return row.descend(1, step.optimizer.learning_rate);
    case OptimizerType::Lamb:
    case OptimizerType::PartialRowwiseLamb:
      return dense_lamb(step, row);
    case OptimizerType::Lars:
      return dense_lars(step.optimizer, row);
  }
}

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
