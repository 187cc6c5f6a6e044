#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "shardsim/core/half.h"
#include "shardsim/core/random.h"
#include "shardsim/oracle/interval.h"
#include "shardsim/oracle/optimizer.h"

namespace shardsim::sim::oracle {
namespace {

/// Of either sign and `bits` significant bits, with a magnitude below 2^exponent.
float draw_float(Random random, int bits, int exponent) {
  const auto digits = static_cast<double>(random.at(0).below(std::int64_t{1} << bits));
  return static_cast<float>(
      std::ldexp(random.at(1).below(2) == 0 ? digits : -digits, exponent - bits));
}

Interval sum_of(const std::vector<float>& terms) {
  Sum sum;
  for (const float term : terms) sum.add(term);
  return sum.total();
}

/// Adds two of the terms at random until one is left, which reaches every order and bracketing.
float add_at_random(std::vector<float> terms, Random random) {
  while (terms.size() > 1) {
    const Random draw = random.at(terms.size());
    std::swap(terms[draw.at(0).below(count_of(terms))], terms.back());
    const float taken = terms.back();
    terms.pop_back();
    terms[draw.at(1).below(count_of(terms))] += taken;
  }
  return terms[0];
}

TEST(Sum, holds_every_order_of_summation) {
  int exact_count = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    const Random random(seed);
    const int bits = 18 + static_cast<int>(random.at(0).below(7));
    const int exponent = seed % 3 == 0 ? -124 : 0;
    std::vector<float> terms(2 + random.at(1).below(12));
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const Random draw = random.at(2).at(i);
      terms[i] = draw_float(draw, bits, exponent + static_cast<int>(draw.below(4)));
    }
    const Interval total = sum_of(terms);
    exact_count += total.is_exact() ? 1 : 0;
    for (int order = 0; order < 8; ++order) {
      ASSERT_TRUE(total.contains(add_at_random(terms, random.at(3).at(order)))) << seed;
    }
  }
  EXPECT_GT(exact_count, 400);
  EXPECT_LT(exact_count, 1600);
}

TEST(Sum, is_exact_just_while_every_partial_sum_is_a_float) {
  EXPECT_TRUE(sum_of({0x1p23F, 0x1p23F - 1, 1, -0x1p24F}).is_zero());
  EXPECT_FALSE(sum_of({0x1p24F, 1, -0x1p24F}).is_exact());
  EXPECT_TRUE(sum_of({0, 0.1F, 0}).is_exact());
  EXPECT_FALSE(sum_of({3e38F, 3e38F, -3e38F}).is_finite());
}

TEST(Sum, is_no_wider_than_its_roundings) {
  const Interval total = sum_of({0.1F, 0.2F, 0.3F});
  EXPECT_NEAR(total.high - total.low, 2 * 2 * 0x1p-24 * 0.6, 1e-12);
}

TEST(Interval, holds_what_fp32_computes_from_underflow_to_overflow) {
  for (int seed = 0; seed < 20000; ++seed) {
    const auto draw = [&](int index) {
      const Random random = Random(seed).at(index);
      const int exponent = static_cast<int>(random.at(2).below(150)) - 90;
      return draw_float(random, seed % 2 == 0 ? 24 : 3, seed % 4 < 2 ? exponent : 0);
    };
    const float a = draw(0);
    const float b = draw(1);
    const float c = draw(2);
    const auto holds = [](Interval interval, float value) {
      return interval.contains(value) || (std::isnan(value) && !interval.is_finite());
    };
    ASSERT_TRUE(holds(Interval(a) * b - c, a * b - c)) << seed;
    ASSERT_TRUE(holds(Interval(a) * b + c, std::fma(a, b, c))) << seed;
    const float root = std::sqrt((a + b) * (a + b));
    ASSERT_TRUE(holds(c / (square_root(square(Interval(a) + b)) + 1e-8F), c / (root + 1e-8F)));
    ASSERT_TRUE(holds(divided_once(Interval(a) + b, 3), (a + b) / 3)) << seed;
    for (const float value : {a * b / c, a / c * b, a * (b / c)}) {
      ASSERT_TRUE(holds(scaled(a, b, c), value)) << seed;
    }
  }
}

TEST(Interval, stays_exact_where_fp32_does) {
  EXPECT_TRUE((Interval(0.75F) - Interval(0.5F) * 1.5F).is_zero());
  EXPECT_TRUE(square_root(2.25F).is_exact());
  EXPECT_FALSE(square_root(2.0F).is_exact());
  EXPECT_FALSE((Interval(0x1p-100F) * 0x1p-100F).is_exact());
  const Interval third = divided_once(1.0F, 3);
  EXPECT_TRUE(third.is_exact() && third.contains(1.0F / 3));
}

TEST(Narrowing, agrees_with_the_bits_of_both_formats) {
  for (int seed = 0; seed < 20000; ++seed) {
    const float value = draw_float(Random(seed), 9 + seed % 5, 15 - seed % 43);
    const Interval half = transported(value, Precision::Fp16, 1);
    ASSERT_TRUE(half.is_exact() && half.contains(from_fp16(to_fp16(value)))) << value;
    ASSERT_TRUE(stored_as_fp16(value, false).contains(half.low)) << value;
    ASSERT_EQ(is_fp16(value), half.contains(value)) << value;
    ASSERT_EQ(transported(value, Precision::Bf16, 1).low, from_bf16(to_bf16(value))) << value;
  }
}

TEST(Narrowing, scales_and_clamps) {
  EXPECT_EQ(transported(1e6F, Precision::Fp16, 1).high, 65504);
  EXPECT_EQ(transported(-1e3F, Precision::Fp16, 128).low, -65504.0 / 128);
  EXPECT_EQ(transported(0.3333F, Precision::Fp16, 3).low, 1.0F / 3);
  EXPECT_TRUE(transported(0x1p-30F, Precision::Fp16, 1).is_zero());
  EXPECT_EQ(transported(0x1p-30F, Precision::Fp16, 1024).low, 0x1p-30);
}

TEST(Narrowing, stochastic_rounding_gives_the_two_neighbours) {
  const Interval stored = stored_as_fp16(1.0001F, true);
  EXPECT_EQ(stored.low, 1);
  EXPECT_EQ(stored.high, 1 + 0x1p-10);
  EXPECT_TRUE(stored_as_fp16(1.5F, true).is_exact());
}

/// `row` is the weights, then the state.
void expect_step(const OptimizerConfig& config, const std::vector<float>& gradient,
                 const std::vector<float>& row, const std::vector<double>& expected) {
  std::vector<Interval> values(row.begin(), row.end());
  OptimizerStep(config, 1).apply(std::vector<Interval>(gradient.begin(), gradient.end()), values);
  ASSERT_EQ(values.size(), expected.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    EXPECT_NEAR(values[i].low, expected[i], 1e-5) << i;
    EXPECT_NEAR(values[i].high, expected[i], 1e-5) << i;
  }
}

TEST(Optimizer, sgd_and_adagrad_ignore_weight_decay) {
  expect_step({.weight_decay = 1}, {3, -4}, {1, 1}, {-0.5, 3});
  expect_step({.type = OptimizerType::Adagrad, .weight_decay = 1}, {2, 3}, {1, 1, 0, 16},
              {0.5, 0.7, 4, 25});
}

TEST(Optimizer, rowwise_adagrad_matches_worked_examples) {
  OptimizerConfig config{.type = OptimizerType::RowwiseAdagrad, .learning_rate = 0.1F};
  config.weight_decay = 1;
  expect_step(config, {3, 4}, {1, 1, 0}, {0.91515, 0.88686, 12.5});
  expect_step(config, {1, -1}, {0, 0, 0}, {-0.1, 0.1, 1});
  config.weight_decay_mode = WeightDecayMode::L2;
  expect_step(config, {1, -3}, {1, 1, 0}, {0.9, 1.1, 4});
  config.weight_decay_mode = WeightDecayMode::Decouple;
  expect_step(config, {2, -2}, {1, 1, 0}, {0.8, 1, 4});
  config.max_norm = 1;
  expect_step(config, {0, 0}, {3, 4, 1}, {0.6, 0.8, 1});
}

TEST(Optimizer, the_adam_family_matches_worked_examples) {
  OptimizerConfig config{.type = OptimizerType::Adam, .beta1 = 0.5F, .beta2 = 0.75F};
  expect_step(config, {2, -4}, {3, 4, 0, 0, 0, 0}, {2.5, 4.5, 1, -2, 1, 4});
  config.type = OptimizerType::PartialRowwiseAdam;
  expect_step(config, {1, 7}, {3, 4, 0, 0, 0}, {2.9, 3.3, 0.5, 3.5, 6.25});
  config.type = OptimizerType::Lamb;
  expect_step(config, {2, 0}, {3, 4, 0, 0, 0, 0}, {0.5, 4, 1, 0, 1, 0});
  expect_step(config, {0, 0}, {3, 4, 0, 0, 0, 0}, {3, 4, 0, 0, 0, 0});
  config.type = OptimizerType::Adam;
  config.weight_decay = 0.5F;
  expect_step(config, {0, 0}, {3, 4, 0, 0, 0, 0}, {2.25, 3, 0, 0, 0, 0});
}

TEST(Optimizer, adam_by_reciprocal_allows_one_more_rounding) {
  const OptimizerConfig config{
      .type = OptimizerType::Adam, .learning_rate = 1, .eps = 0, .beta1 = 0, .beta2 = 0};
  const auto weight_after = [&](Differences differences) {
    std::vector<Interval> row(3);
    OptimizerStep(config, 1, nullptr, differences).apply(std::vector<Interval>{41.0F}, row);
    return row[0];
  };
  // 41 times its rounded reciprocal is the float below 1.
  constexpr double kProduct = 1 - 0x1p-24;
  EXPECT_FALSE(weight_after({}).contains(-kProduct));
  Differences differences;
  differences.add(Difference::AdamByReciprocal);
  EXPECT_TRUE(weight_after(differences).contains(-kProduct));
}

TEST(Optimizer, lars_matches_worked_examples) {
  const OptimizerConfig config{.type = OptimizerType::Lars, .momentum = 0.5F, .eta = 0.5F};
  expect_step(config, {6, 8}, {3, 4, 2, 0}, {1.25, 3, 1.75, 1});
  expect_step(config, {0, 0}, {3, 4, 2, 0}, {2, 4, 1, 0});
}

TEST(Optimizer, a_gradient_that_nearly_cancels_can_move_adagrad_a_whole_step) {
  const std::vector<Interval> gradient{sum_of({100.1F, 0.3F, -100.1F, -0.3F})};
  std::vector<Interval> row{1.0F, 0.0F};
  OptimizerStep({.type = OptimizerType::Adagrad}, 1).apply(gradient, row);
  EXPECT_TRUE(row[0].contains(0.5) && row[0].contains(1.5));
}

}  // namespace
}  // namespace shardsim::sim::oracle
