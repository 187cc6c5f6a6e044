// Each optimizer on hand-worked values and against double precision, and how fp16 is rounded.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <valarray>

#include "shardsim/core/half.h"
#include "shardsim/core/names.h"
#include "tests/kernels/lookup_fixture.h"

namespace shardsim {
namespace {

using Doubles = std::valarray<double>;
using FloatList = std::vector<float>;

/// One row in double precision. State that is kept per row is repeated in each column.
struct DoubleRow {
  Doubles w;
  Doubles m = Doubles(w.size());
  Doubles v = Doubles(w.size());

  static double norm(const Doubles& x) { return std::sqrt((x * x).sum()); }
  static Doubles mean(const Doubles& x) {
    return Doubles(x.sum() / static_cast<double>(x.size()), x.size());
  }

  void step(const OptimizerConfig& config, const Doubles& g, int t) {
    using enum OptimizerType;
    const double rate = config.learning_rate;
    const double decay = config.weight_decay;
    const double eps = config.eps;
    if (config.type == Sgd) {
      w -= rate * g;
    } else if (config.type == Adagrad || config.type == RowwiseAdagrad) {
      m += config.type == Adagrad ? Doubles(g * g) : mean(g * g);
      w -= rate * g / (std::sqrt(m) + eps);
    } else if (config.type == Lars) {
      const double a = rate * config.eta * norm(w) / (norm(g) + decay * norm(w));
      m = double{config.momentum} * m + a * (g + decay * w);
      w -= m;
    } else {
      const double beta1 = config.beta1;
      const double beta2 = config.beta2;
      const bool whole = config.type == Adam || config.type == Lamb;
      const bool lamb = config.type == Lamb || config.type == PartialRowwiseLamb;
      m = beta1 * m + (1 - beta1) * g;
      v = beta2 * v + (1 - beta2) * (whole ? Doubles(g * g) : mean(g * g));
      const Doubles r =
          m / (1 - std::pow(beta1, t)) / (std::sqrt(v / (1 - std::pow(beta2, t))) + eps) +
          decay * w;
      w -= rate * (lamb ? norm(w) / norm(r) : 1) * r;
    }
  }
};

class OptimizerTest : public LookupFixture {
 protected:
  /// Trains the first row of `store`, and returns it.
  RowValues train(const LookupKernel& kernel, const std::shared_ptr<RowStore>& store,
                  const UpdateStep& step, const FloatList& gradient) {
    kernel.backward_update(*stream, sequence_batch(store, {0}), floats(gradient), {step});
    return store->read(std::vector<std::int64_t>{0});
  }

  std::shared_ptr<RowStore> one_row(const FloatList& weights, OptimizerType type,
                                    Precision precision = Precision::Fp32) {
    TableConfig table = table_of(1, count_of(weights), type);
    table.data_type = precision;
    auto store = whole_store(table);
    RowValues values = store->read(store->held_rows());
    values.weights = weights;
    store->write(values);
    return store;
  }

  void expect_step(const OptimizerConfig& optimizer, const FloatList& w, const FloatList& g,
                   const RowValues& expected) {
    for_each_kernel([&](const LookupKernel& kernel) {
      const RowValues row = train(kernel, one_row(w, optimizer.type), {optimizer}, g);
      EXPECT_EQ(row.weights, expected.weights);
      EXPECT_EQ(row.momentum1, expected.momentum1);
      EXPECT_EQ(row.exp_avg_sq, expected.exp_avg_sq);
    });
  }
};

TEST_F(OptimizerTest, adagrad_squares_the_sum_of_duplicates) {
  for_each_kernel([&](const LookupKernel& kernel) {
    const auto store = one_row({1}, OptimizerType::Adagrad);
    kernel.backward_update(*stream, sequence_batch(store, {0, 0}), floats({1, 1}),
                           {{.optimizer = {.type = OptimizerType::Adagrad, .eps = 2}}});
    const RowValues row = store->read(store->held_rows());
    EXPECT_EQ(row.momentum1, FloatList{4});
    EXPECT_EQ(row.weights, FloatList{0.75});
  });
}

// The mean square of (1, 7) is 25, so k = 0.5 / (5 + 3) = 1/16 in each case.
TEST_F(OptimizerTest, rowwise_adagrad_decays_as_its_mode_says) {
  OptimizerConfig optimizer{.type = OptimizerType::RowwiseAdagrad, .eps = 3, .weight_decay = 0.5};
  expect_step(optimizer, {2, 4}, {1, 7}, {.weights = {1.9375, 3.5625}, .momentum1 = {25}});
  optimizer.weight_decay_mode = WeightDecayMode::Decouple;
  expect_step(optimizer, {2, 4}, {1, 7}, {.weights = {1.4375, 2.5625}, .momentum1 = {25}});
  optimizer.weight_decay_mode = WeightDecayMode::L2;
  expect_step(optimizer, {2, 4}, {0, 5}, {.weights = {1.9375, 3.5625}, .momentum1 = {25}});
}

TEST_F(OptimizerTest, max_norm_only_shrinks) {
  OptimizerConfig optimizer{.type = OptimizerType::RowwiseAdagrad, .eps = 3, .max_norm = 2.5};
  expect_step(optimizer, {3.0625, 4.4375}, {1, 7}, {.weights = {1.5, 2}, .momentum1 = {25}});
  optimizer.max_norm = 6;
  expect_step(optimizer, {3.0625, 4.4375}, {1, 7}, {.weights = {3, 4}, .momentum1 = {25}});
}

// In a first step the corrected moments are g and g², so r = g / (|g| + eps) + decay × w.
TEST_F(OptimizerTest, adam_and_lamb_take_the_worked_first_step) {
  OptimizerConfig optimizer{
      .type = OptimizerType::Adam, .eps = 1, .beta1 = 0.5, .beta2 = 0.75, .weight_decay = 0.25};
  expect_step(optimizer, {2, 4}, {1, -3}, {{}, {1.5, 3.875}, {0.5, -1.5}, {0.25, 2.25}});
  optimizer.type = OptimizerType::Lamb;
  expect_step(optimizer, {2, 0}, {0, 0}, {{}, {1, 0}, {0, 0}, {0, 0}});
  optimizer.type = OptimizerType::PartialRowwiseAdam;
  optimizer.eps = 3;
  expect_step(optimizer, {2, 4}, {1, 7}, {{}, {1.6875, 3.0625}, {0.5, 3.5}, {6.25}});
}

// a = 0.5 × 2 × 5 / (10 + 2 × 5) = 1/4.
TEST_F(OptimizerTest, lars_takes_the_worked_first_step) {
  expect_step({.type = OptimizerType::Lars, .weight_decay = 2, .eta = 2}, {3, 4}, {8, -6},
              {.weights = {-0.5, 3.5}, .momentum1 = {3.5, 0.5}});
}

TEST_F(OptimizerTest, a_zero_denominator_takes_no_step) {
  expect_step({.type = OptimizerType::Lamb}, {3, 4}, {0, 0}, {{}, {3, 4}, {0, 0}, {0, 0}});
  expect_step({.type = OptimizerType::PartialRowwiseLamb}, {3, 4}, {0, 0},
              {{}, {3, 4}, {0, 0}, {0}});
  expect_step({.type = OptimizerType::Lars}, {3, 4}, {0, 0}, {{}, {3, 4}, {0, 0}, {}});
}

TEST_F(OptimizerTest, four_steps_stay_close_to_double_precision) {
  constexpr int kWidth = 37;
  // Values stay below 4, and a step rounds fewer than 32 times on the way to one of them.
  constexpr double kErrorPerStep = 32 * 4 * 0x1p-24;
  for (const OptimizerType type : values_of<OptimizerType>()) {
    SCOPED_TRACE(name_of(type));
    const OptimizerConfig optimizer{
        .type = type, .learning_rate = 0.1F, .eps = 0.01F, .weight_decay = 0.1F, .eta = 0.7F};
    for_each_kernel([&](const LookupKernel& kernel) {
      const auto store = whole_store(table_of(1, kWidth, type));
      const FloatList first = store->read(store->held_rows()).weights;
      DoubleRow expected{Doubles(kWidth)};
      std::copy(first.begin(), first.end(), std::begin(expected.w));
      for (int t = 1; t <= 4; ++t) {
        FloatList gradient(kWidth);
        Doubles g(kWidth);
        for (int c = 0; c < kWidth; ++c) {
          gradient[c] = static_cast<float>(6 * Random(t).at(c).unit() - 3);
          g[c] = gradient[c] / 3.0;
        }
        expected.step(optimizer, g, t);
        const RowValues row = train(kernel, store, {optimizer, t, 3}, gradient);
        const auto expect_close = [&](const FloatList& actual, const Doubles& wanted) {
          for (std::size_t c = 0; c < actual.size(); ++c) {
            ASSERT_NEAR(actual[c], wanted[c], t * kErrorPerStep) << "step " << t;
          }
        };
        expect_close(row.weights, expected.w);
        expect_close(row.momentum1, expected.m);
        expect_close(row.exp_avg_sq, expected.v);
      }
    });
  }
}

TEST_F(OptimizerTest, every_fp16_value_is_read_exactly) {
  FloatList values;
  for (std::uint16_t half = 1; half <= 0x7C00; ++half) {
    values.insert(values.end(), {from_fp16(half), -from_fp16(half)});
  }
  const auto store = one_row(values, OptimizerType::Sgd, Precision::Fp16);
  for_each_kernel([&](const LookupKernel& kernel) {
    const Tensor<float> output(*stream, count_of(values), "output");
    kernel.forward(*stream, sequence_batch(store, {0}), output);
    EXPECT_EQ(download(*stream, output), values);
  });
}

TEST_F(OptimizerTest, fp16_rounds_to_nearest_even_at_the_edges_of_its_range) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  FloatList values;
  FloatList rounded;
  // Enough copies to fill whole vectors and leave a tail.
  for (int copy = 0; copy < 3; ++copy) {
    values.insert(values.end(),
                  {1 + 0x1p-11F, 1 + 0x3p-11F, 1.0009F, 0x1p-25F, 0x3p-25F, 65519, -1e6});
    rounded.insert(rounded.end(), {1, 1 + 0x1p-9F, 1 + 0x1p-10F, 0, 0x1p-23F, 65504, -kInfinity});
  }
  for_each_kernel([&](const LookupKernel& kernel) {
    const auto store = one_row(FloatList(values.size()), OptimizerType::Sgd, Precision::Fp16);
    EXPECT_EQ(train(kernel, store, {{.learning_rate = -1}}, values).weights, rounded);
  });
}

TEST_F(OptimizerTest, stochastic_rounding_picks_a_neighbour_without_bias) {
  constexpr int kWidth = 4096;
  const UpdateStep step{{.learning_rate = -1, .stochastic_rounding = true}};
  const auto rounded = [&](float value) {
    const auto store = one_row(FloatList(kWidth), OptimizerType::Sgd, Precision::Fp16);
    return train(*make_cpu_fused_kernel(), store, step, FloatList(kWidth, value)).weights;
  };
  const auto expect_quarter_way = [&](float near, float far) {
    const FloatList weights = rounded(near + (far - near) / 4);
    const auto far_count = std::count(weights.begin(), weights.end(), far);
    EXPECT_EQ(std::count(weights.begin(), weights.end(), near), kWidth - far_count);
    // Four standard deviations of a binomial count: 4 × sqrt(4096 × 1/4 × 3/4).
    EXPECT_NEAR(far_count, 1024, 111);
  };
  expect_quarter_way(1, 1 + 0x1p-10F);
  expect_quarter_way(-1, -1 + 0x1p-11F);
  expect_quarter_way(0, -0x1p-24F);
  EXPECT_THAT(rounded(1.5), testing::Each(1.5));
  EXPECT_THAT(rounded(65510), testing::Each(kMaxFp16));
}

TEST_F(OptimizerTest, stochastic_rounding_depends_on_the_step_and_not_on_the_shard) {
  TableConfig table = table_of(8, 64);
  table.data_type = Precision::Fp16;
  for_each_kernel([&](const LookupKernel& kernel) {
    const auto row_five = [&](Range rows, Range columns, std::int64_t number) {
      const auto store = std::make_shared<RowStore>(*stream, config, table, rows, columns);
      const std::vector<std::int64_t> local{5 - rows.begin};
      kernel.backward_update(*stream, sequence_batch(store, local),
                             floats(FloatList(columns.size(), 0.01F)),
                             {{{.stochastic_rounding = true}, number}});
      const FloatList weights = store->read(local).weights;
      return FloatList(weights.end() - 40, weights.end());
    };
    EXPECT_EQ(row_five({0, 8}, {0, 64}, 1), row_five({4, 6}, {24, 64}, 1));
    EXPECT_NE(row_five({0, 8}, {0, 64}, 1), row_five({0, 8}, {0, 64}, 2));
  });
}

}  // namespace
}  // namespace shardsim
