// Optimizers of one's own, through every check: a formula that the oracle knows, and one that it
// does not.
#include <shardsim/gtest.h>

#include <cmath>
#include <iostream>

using namespace shardsim;

namespace {

void adagrad(const RowUpdate<float>& row) {
  for (std::size_t i = 0; i < row.weights.size(); ++i) {
    const float g = row.gradient[i];
    row.momentum1[i] += g * g;
    row.weights[i] -= row.config.learning_rate * g / (std::sqrt(row.momentum1[i]) + row.config.eps);
  }
}

TEST(Adagrad, is_the_oracles) {
  const sim::UnderTest mine{.parts = {.optimizer = {OptimizerType::Adagrad, adagrad}}};
  EXPECT_TRUE(sim::passes(sim::check_generated(mine, {.count = 30})));
}

// Nesterov momentum keeps a value per weight, as LARS does.
void nesterov(const RowUpdate<float>& row) {
  const float rate = row.config.learning_rate;
  const float mu = row.config.momentum;
  for (std::size_t i = 0; i < row.weights.size(); ++i) {
    row.momentum1[i] = std::fma(mu, row.momentum1[i], row.gradient[i]);
    row.weights[i] -= rate * std::fma(mu, row.momentum1[i], row.gradient[i]);
  }
}

void nesterov_formula(const RowUpdate<sim::Real>& row) {
  const double mu = row.config.momentum;
  for (std::size_t i = 0; i < row.weights.size(); ++i) {
    row.momentum1[i] = mu * row.momentum1[i] + row.gradient[i];
    row.weights[i] -= row.config.learning_rate * (row.gradient[i] + mu * row.momentum1[i]);
  }
}

TEST(Nesterov, follows_its_formula) {
  const sim::UnderTest mine{.parts = {.optimizer = {OptimizerType::Lars, nesterov}},
                            .formula = nesterov_formula};
  EXPECT_TRUE(sim::passes(sim::check_generated(mine, {.count = 30})));
}

// It looks ahead with the momentum of the step before.
void stale_nesterov(const RowUpdate<float>& row) {
  const float mu = row.config.momentum;
  for (std::size_t i = 0; i < row.weights.size(); ++i) {
    row.weights[i] -= row.config.learning_rate * (row.gradient[i] + mu * row.momentum1[i]);
    row.momentum1[i] = mu * row.momentum1[i] + row.gradient[i];
  }
}

TEST(Nesterov, is_caught_with_stale_momentum) {
  const sim::Outcome outcome = sim::check_generated(
      {.parts = {.optimizer = {OptimizerType::Lars, stale_nesterov}}, .formula = nesterov_formula});
  EXPECT_TRUE(sim::fails(outcome, "reference-update"));
  std::cout << outcome.message << '\n';
}

}  // namespace
