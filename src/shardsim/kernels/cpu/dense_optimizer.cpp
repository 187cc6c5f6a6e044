#include "shardsim/kernels/cpu/dense_optimizer.h"

#include <array>
#include <cmath>
#include <vector>

namespace shardsim::cpu {
namespace {

using Floats = std::span<const float>;

float dense_norm(Floats x) { return std::sqrt(dense_dot(x, x)); }

float dense_mean_square(Floats x) { return dense_dot(x, x) / static_cast<float>(x.size()); }

void dense_descend(std::span<float> w, float rate, Floats direction) {
  for (std::size_t c = 0; c < w.size(); ++c) w[c] -= rate * direction[c];
}

void dense_adagrad(const OptimizerConfig& config, Floats g, DenseRow row) {
  for (std::size_t c = 0; c < g.size(); ++c) {
    row.momentum1[c] += g[c] * g[c];
    row.weights[c] -= config.learning_rate * g[c] / (std::sqrt(row.momentum1[c]) + config.eps);
  }
}

void dense_rowwise_adagrad(const OptimizerConfig& config, Floats g, DenseRow row) {
  const std::span<float> w = row.weights;
  const bool l2 = config.weight_decay_mode == WeightDecayMode::L2;
  std::vector<float> h(g.begin(), g.end());
  if (l2) {
    for (std::size_t c = 0; c < g.size(); ++c) h[c] += config.weight_decay * w[c];
  }
  row.momentum1[0] += dense_mean_square(h);
  const float k = config.learning_rate / (std::sqrt(row.momentum1[0]) + config.eps);
  float keep = 1;
  if (l2) keep = 1 - k * config.weight_decay;
  if (config.weight_decay_mode == WeightDecayMode::Decouple) {
    keep = 1 - config.learning_rate * config.weight_decay;
  }
  for (std::size_t c = 0; c < g.size(); ++c) w[c] = keep * w[c] - k * g[c];

  const float norm = dense_norm(w);
  if (config.max_norm > 0 && norm > config.max_norm) {
    for (float& weight : w) weight *= config.max_norm / norm;
  }
}

float dense_bias_correction(float beta, std::int64_t t) {
  return static_cast<float>(1 - std::pow(static_cast<double>(beta), static_cast<double>(t)));
}

/// Advances both moments, and returns r.
std::vector<float> dense_adam_direction(const UpdateStep& step, Floats g, DenseRow row) {
  const OptimizerConfig& config = step.optimizer;
  const bool per_row = state_of(config.type).exp_avg_sq == StateShape::PerRow;
  const std::span<float> m = row.momentum1;
  const std::span<float> v = row.exp_avg_sq;
  for (std::size_t c = 0; c < m.size(); ++c) m[c] = config.beta1 * m[c] + (1 - config.beta1) * g[c];
  for (std::size_t c = 0; c < v.size(); ++c) {
    const float square = per_row ? dense_mean_square(g) : g[c] * g[c];
    v[c] = config.beta2 * v[c] + (1 - config.beta2) * square;
  }
  const float correction1 = dense_bias_correction(config.beta1, step.number);
  const float correction2 = dense_bias_correction(config.beta2, step.number);
  std::vector<float> r(g.size());
  for (std::size_t c = 0; c < g.size(); ++c) {
    const float m_hat = m[c] / correction1;
    const float v_hat = v[per_row ? 0 : c] / correction2;
    r[c] = m_hat / (std::sqrt(v_hat) + config.eps) + config.weight_decay * row.weights[c];
  }
  return r;
}

void dense_lamb(const UpdateStep& step, Floats g, DenseRow row) {
  const std::vector<float> r = dense_adam_direction(step, g, row);
  if (dense_norm(r) == 0) return;
  const float trust = dense_norm(row.weights) / dense_norm(r);
  dense_descend(row.weights, step.optimizer.learning_rate * trust, r);
}

void dense_lars(const OptimizerConfig& config, Floats g, DenseRow row) {
  const std::span<float> w = row.weights;
  const std::span<float> m = row.momentum1;
  const float denominator = dense_norm(g) + config.weight_decay * dense_norm(w);
  const float a =
      denominator == 0 ? 0 : config.learning_rate * config.eta * dense_norm(w) / denominator;
  for (std::size_t c = 0; c < g.size(); ++c) {
    m[c] = config.momentum * m[c] + a * (g[c] + config.weight_decay * w[c]);
    w[c] -= m[c];
  }
}

}  // namespace

float dense_dot(std::span<const float> a, std::span<const float> b) {
  std::array<float, 16> lanes{};
  for (std::size_t c = 0; c < a.size(); ++c) lanes[c % lanes.size()] += a[c] * b[c];
  for (std::size_t half = lanes.size() / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

void dense_optimizer_step(const UpdateStep& step, std::span<const float> gradient, DenseRow row) {
  const OptimizerConfig& config = step.optimizer;
  switch (config.type) {
    case OptimizerType::Sgd:
      return dense_descend(row.weights, config.learning_rate, gradient);
    case OptimizerType::Adagrad:
      return dense_adagrad(config, gradient, row);
    case OptimizerType::RowwiseAdagrad:
      return dense_rowwise_adagrad(config, gradient, row);
    case OptimizerType::Adam:
    case OptimizerType::PartialRowwiseAdam:
      return dense_descend(row.weights, config.learning_rate,
                           dense_adam_direction(step, gradient, row));
    case OptimizerType::Lamb:
    case OptimizerType::PartialRowwiseLamb:
      return dense_lamb(step, gradient, row);
    case OptimizerType::Lars:
      return dense_lars(config, gradient, row);
  }
}

}  // namespace shardsim::cpu
