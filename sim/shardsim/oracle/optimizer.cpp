#include "shardsim/oracle/optimizer.h"

#include <utility>
#include <vector>

#include "shardsim/core/index.h"

// The letters are those of the formulas in docs/sharding.md: w weights, g gradient, s
// Adagrad's sum, m and v the moments, r Adam's direction.
namespace shardsim::sim::oracle {
namespace {

using Values = std::span<Interval>;
using ConstValues = std::span<const Interval>;

Interval sum_of_squares(ConstValues values) {
  Sum sum;
  for (const Interval value : values) sum.add(square(value));
  return non_negative(sum.total());
}

Interval mean_square(ConstValues values) {
  return non_negative(sum_of_squares(values) / static_cast<float>(values.size()));
}

Interval norm_of(ConstValues values) { return square_root(sum_of_squares(values)); }

void sgd(const OptimizerConfig& config, ConstValues g, Values w) {
  for (std::size_t i = 0; i < w.size(); ++i) w[i] = w[i] - config.learning_rate * g[i];
}

void adagrad(const OptimizerConfig& config, ConstValues g, Values w, Values s) {
  for (std::size_t i = 0; i < w.size(); ++i) {
    s[i] = s[i] + square(g[i]);
    w[i] = w[i] - scaled(config.learning_rate, g[i], square_root(s[i]) + config.eps);
  }
}

void limit_norm(float max_norm, Values w) {
  const Interval norm = norm_of(w);
  if (norm.high <= max_norm) return;
  const Interval excessive{std::max<double>(norm.low, max_norm), norm.high};
  for (Interval& weight : w) {
    const Interval shrunk = scaled(weight, max_norm, excessive);
    weight = norm.low > max_norm ? shrunk : hull(weight, shrunk);
  }
}

void rowwise_adagrad(const OptimizerConfig& config, ConstValues g, Values w, Interval& s) {
  const Interval decay = config.weight_decay;
  std::vector<Interval> h(g.begin(), g.end());
  if (config.weight_decay_mode == WeightDecayMode::L2) {
    for (std::size_t i = 0; i < w.size(); ++i) h[i] = g[i] + decay * w[i];
  }
  s = s + mean_square(h);
  const Interval k = config.learning_rate / (square_root(s) + config.eps);
  Interval kept = 1.0F;
  if (config.weight_decay_mode == WeightDecayMode::L2) kept = kept - k * decay;
  if (config.weight_decay_mode == WeightDecayMode::Decouple) {
    kept = kept - config.learning_rate * decay;
  }
  for (std::size_t i = 0; i < w.size(); ++i) w[i] = kept * w[i] - k * g[i];
}

void lamb_step(const OptimizerConfig& config, ConstValues r, Values w) {
  const Interval direction_norm = norm_of(r);
  if (direction_norm.is_zero()) return;
  const Interval weight_norm = norm_of(w);
  const Interval rate = scaled(config.learning_rate, weight_norm, direction_norm);
  const Interval ratio = weight_norm / direction_norm;
  for (std::size_t i = 0; i < w.size(); ++i) {
    w[i] = w[i] - hull(rate * r[i], config.learning_rate * (ratio * r[i]));
  }
}

void lars(const OptimizerConfig& config, ConstValues g, Values w, Values m) {
  const Interval weight_norm = norm_of(w);
  const Interval denominator = norm_of(g) + config.weight_decay * weight_norm;
  const Interval rate = Interval(config.learning_rate) * config.eta;
  const Interval a = denominator.is_zero() ? Interval() : scaled(rate, weight_norm, denominator);
  for (std::size_t i = 0; i < w.size(); ++i) {
    m[i] = config.momentum * m[i] + a * (g[i] + config.weight_decay * w[i]);
    w[i] = w[i] - m[i];
  }
}

std::int64_t values_per_row(StateKind kind, std::int64_t width) {
  if (kind == StateKind::None) return 0;
  return kind == StateKind::PerRow ? 1 : width;
}

/// Of momentum1 and of exp_avg_sq.
std::pair<StateKind, StateKind> state_kinds(OptimizerType type) {
  switch (type) {
    case OptimizerType::Sgd:
      break;
    case OptimizerType::RowwiseAdagrad:
      return {StateKind::PerRow, StateKind::None};
    case OptimizerType::Adagrad:
    case OptimizerType::Lars:
      return {StateKind::PerElement, StateKind::None};
    case OptimizerType::Adam:
    case OptimizerType::Lamb:
      return {StateKind::PerElement, StateKind::PerElement};
    case OptimizerType::PartialRowwiseAdam:
    case OptimizerType::PartialRowwiseLamb:
      return {StateKind::PerElement, StateKind::PerRow};
  }
  return {StateKind::None, StateKind::None};
}

}  // namespace

StateKind momentum1_kind(OptimizerType type) { return state_kinds(type).first; }

StateKind exp_avg_sq_kind(OptimizerType type) { return state_kinds(type).second; }

RowShape row_shape(OptimizerType type, std::int64_t width) {
  return {width, values_per_row(momentum1_kind(type), width),
          values_per_row(exp_avg_sq_kind(type), width)};
}

OptimizerStep::OptimizerStep(const OptimizerConfig& config, std::int64_t number,
                             const OwnFormula* own_formula, Differences differences,
                             Precision stored_as)
    : config_(config),
      number_(number),
      own_formula_(own_formula && own_formula->replaces(config.type) ? own_formula : nullptr),
      differences_(differences),
      stored_as_(stored_as),
      first_(decay_of(config.beta1)),
      second_(decay_of(config.beta2)) {}

OptimizerStep::Decay OptimizerStep::decay_of(float beta) const {
  const double power = std::pow(static_cast<double>(beta), static_cast<double>(number_));
  if (!differences_.has(Difference::BiasCorrectionInFp32)) {
    return {1.0F - beta, static_cast<float>(1 - power)};
  }
  // CUDA bounds powf's error by 4 units in the last place, each at most 2u of the value. The
  // subtraction cancels, so at t = 2 that is 10⁻⁴ of Adam's second correction.
  const double error = 4 * (2 * kUnitRoundoff * power + kLeastFloat);
  const Interval one = 1.0F;
  return {one - beta, one - Interval{power - error, power + error}};
}

std::vector<Interval> OptimizerStep::adam(ConstValues g, ConstValues w, Values m, Values v) const {
  const bool is_per_row = exp_avg_sq_kind(config_.type) == StateKind::PerRow;
  if (is_per_row) v[0] = config_.beta2 * v[0] + second_.share * mean_square(g);
  std::vector<Interval> r(w.size());
  for (std::size_t i = 0; i < w.size(); ++i) {
    m[i] = config_.beta1 * m[i] + first_.share * g[i];
    if (!is_per_row) {
      const Interval added = hull(second_.share * square(g[i]), (second_.share * g[i]) * g[i]);
      v[i] = config_.beta2 * v[i] + non_negative(added);
    }
    const Interval mean = m[i] / first_.correction;
    const Interval divisor = square_root(v[is_per_row ? 0 : i] / second_.correction) + config_.eps;
    r[i] = mean / divisor;
    if (differences_.has(Difference::AdamByReciprocal)) r[i] = hull(r[i], mean * (1.0F / divisor));
    r[i] = r[i] + config_.weight_decay * w[i];
  }
  return r;
}

void OptimizerStep::apply(std::span<const Interval> gradient, std::span<Interval> row) const {
  if (own_formula_ != nullptr) return own_formula_->apply(config_, number_, gradient, row);
  const OptimizerType type = config_.type;
  const RowShape shape = row_shape(type, count_of(gradient));
  const Values w = row.first(shape.weights);
  const Values m = row.subspan(shape.weights, shape.momentum1);
  const Values v = row.last(shape.exp_avg_sq);
  switch (type) {
    case OptimizerType::Sgd:
      return sgd(config_, gradient, w);
    case OptimizerType::Adagrad:
      return adagrad(config_, gradient, w, m);
    case OptimizerType::RowwiseAdagrad:
      rowwise_adagrad(config_, gradient, w, m[0]);
      if (config_.max_norm <= 0) return;
      if (stored_as_ == Precision::Fp16 && differences_.has(Difference::MaxNormRoundsTwice)) {
        for (Interval& weight : w) weight = stored_as_fp16(weight, config_.stochastic_rounding);
      }
      return limit_norm(config_.max_norm, w);
    case OptimizerType::Adam:
    case OptimizerType::PartialRowwiseAdam:
      return sgd(config_, adam(gradient, w, m, v), w);
    case OptimizerType::Lamb:
    case OptimizerType::PartialRowwiseLamb:
      return lamb_step(config_, adam(gradient, w, m, v), w);
    case OptimizerType::Lars:
      return lars(config_, gradient, w, m);
  }
}

}  // namespace shardsim::sim::oracle
