#include <cmath>

#include "tests/api/api_support.h"
#include "tests/mpi/job_harness.h"

namespace shardsim::test {
namespace {

using sim::Real;
using testing::HasSubstr;

constexpr const char* kFloatScenario = R"(
arithmetic = "float"
optimizer = { type = "adagrad", learning_rate = 0.1 }
tables = [{ name = "t", num_embeddings = 11, embedding_dim = 4, sharding_type = "row_wise" }]
)";

/// Cuts rows and columns otherwise than the library does, and may lose the last row.
struct GrowingShards : SplitRule {
  bool loses_row = false;

  std::vector<Range> split_rows(std::int64_t row_count, std::int32_t shard_count) const override {
    std::vector<Range> shards(shard_count);
    for (std::int32_t i = 0; i < shard_count; ++i) {
      shards[i] = {row_count / shard_count * i, row_count / shard_count * (i + 1)};
    }
    if (!loses_row) shards.back().end = row_count;
    return shards;
  }
  std::vector<Range> split_columns(std::int64_t column_count, std::int64_t) const override {
    if (column_count == 1) return {{0, 1}};
    return {{0, 1}, {1, column_count}};
  }
};

struct BackwardsKernel : BagKernel {
  void pool(const Bags& bags, std::span<const float> table, std::span<float> out) const override {
    for (std::int64_t i = 0; i < bags.count * bags.width; ++i) {
      out[i] = 0;
      for (auto id = bags.offsets[i / bags.width + 1]; id-- > bags.offsets[i / bags.width];) {
        out[i] += (bags.weights.empty() ? 1 : bags.weights[id]) *
                  table[bags.rows[id] * bags.width + i % bags.width];
      }
    }
  }
};

struct LastGradientWins : BagKernel {
  void add_gradients(const Bags& bags, std::span<const float> given,
                     std::span<float> sums) const override {
    std::ranges::fill(sums, 0.0F);
    BagKernel::add_gradients(bags, given, sums);
  }
};

template <typename Number>
void plain_adagrad(const RowUpdate<Number>& row) {
  using std::sqrt;
  for (std::size_t i = 0; i < row.weights.size(); ++i) {
    row.momentum1[i] += row.gradient[i] * row.gradient[i];
    row.weights[i] -=
        row.config.learning_rate * row.gradient[i] / (sqrt(row.momentum1[i]) + row.config.eps);
  }
}

TEST(OwnParts, the_adapter_gives_the_librarys_bits_on_generated_scenarios) {
  EXPECT_TRUE(sim::passes(sim::check_generated(
      {.parts = {.kernel = std::make_shared<BagKernel>()}, .bit_exact = true}, {.count = 60})));
  EXPECT_TRUE(sim::passes(sim::check_generated(
      {.parts = {.optimizer = {OptimizerType::Adagrad, plain_adagrad<float>}}, .bit_exact = true},
      {.count = 40, .seed = 2})));
}

TEST(OwnParts, any_split_that_tiles_passes_and_a_lost_row_shrinks_to_a_scenario_that_replays) {
  const auto rule = std::make_shared<GrowingShards>();
  const sim::UnderTest tested{.parts = {.split_rule = rule}};
  EXPECT_TRUE(sim::passes(sim::check_generated(tested, {.count = 60, .seed = 3})));

  rule->loses_row = true;
  const sim::Outcome outcome = sim::check_generated(tested);
  ASSERT_TRUE(sim::fails(outcome, "exact-cover"));
  EXPECT_EQ(outcome.run.world_size, 2);
  const std::size_t begin = outcome.message.find("\n\n");
  const std::size_t end = outcome.message.find("\nreplay: SHARDSIM_REPLAY=");
  const ScratchFolder folder;
  const std::string path = folder.write("s.toml", outcome.message.substr(begin, end - begin));
  EXPECT_TRUE(sim::fails(sim::check_scenario_file(path, tested), "exact-cover"));

  const std::string request = outcome.message.substr(outcome.message.rfind("case="));
  const ScopedVariable replay("SHARDSIM_REPLAY", request.c_str());
  const sim::Outcome again = sim::check_generated(tested);
  EXPECT_EQ(again.run_count, 1);
  EXPECT_EQ(again.message, outcome.message);
}

TEST(OwnParts, a_checkpoint_is_resharded_by_the_users_rule_unless_that_loses_a_row) {
  const auto rule = std::make_shared<GrowingShards>();
  const auto check_resumed_on = [&](int world_size) {
    return sim::check_scenario_text(R"(
      [[tables]]
      name = "z"
      num_embeddings = 9
      embedding_dim = 1
      sharding_type = "row_wise"
      managed_collision = {}
      [checkpoint]
      reshard = true
      world_size = )" + std::to_string(world_size),
                                    {.parts = {.split_rule = rule}}, {{3}});
  };
  EXPECT_TRUE(sim::passes(check_resumed_on(2)));
  rule->loses_row = true;
  EXPECT_TRUE(sim::passes(check_resumed_on(3)));
  EXPECT_TRUE(sim::fails(check_resumed_on(2), "exact-cover"));
}

TEST(OwnParts, another_order_of_sums_passes_unless_the_bits_must_agree) {
  sim::UnderTest tested{.parts = {.kernel = std::make_shared<BackwardsKernel>()}};
  EXPECT_TRUE(sim::passes(sim::check_scenario_text(kFloatScenario, tested)));
  tested.bit_exact = true;
  EXPECT_TRUE(sim::fails(sim::check_scenario_text(kFloatScenario, tested), "fused-kernel-parity"));
}

TEST(OwnParts, a_wrong_backward_shows_on_the_first_world_that_it_matters_on) {
  const sim::Outcome outcome = sim::check_scenario_text(
      kFloatScenario, {.parts = {.kernel = std::make_shared<LastGradientWins>()}}, {{1, 2, 3}});
  EXPECT_TRUE(sim::fails(outcome, "reference-update"));
  EXPECT_THAT(outcome.message, HasSubstr("SHARDSIM_REPLAY=world=2,schedule=0"));
}

TEST(OwnFormula, replaces_the_oracles_and_leaves_room_for_rounding_alone) {
  const auto momentum_with = [](float beta) {
    return [beta](const RowUpdate<float>& row) {
      for (std::size_t i = 0; i < row.weights.size(); ++i) {
        row.momentum1[i] = beta * row.momentum1[i] + row.gradient[i];
        row.weights[i] -= row.momentum1[i] * (row.config.learning_rate * (1.0F / 3));
      }
    };
  };
  sim::UnderTest tested{.parts = {.optimizer = {OptimizerType::Adagrad, momentum_with(0.9F)}}};
  EXPECT_TRUE(sim::fails(sim::check_scenario_text(kFloatScenario, tested), "reference-update"));
  tested.formula = [](const RowUpdate<Real>& row) {
    for (std::size_t i = 0; i < row.weights.size(); ++i) {
      row.momentum1[i] = 0.9 * row.momentum1[i] + row.gradient[i];
      row.weights[i] -= row.config.learning_rate * row.momentum1[i] / 3;
    }
  };
  EXPECT_TRUE(sim::passes(sim::check_generated(tested, {.count = 40})));
  tested.parts.optimizer.update = momentum_with(0.90001F);
  EXPECT_TRUE(sim::fails(sim::check_scenario_text(kFloatScenario, tested), "reference-update"));
}

TEST(OwnFormula, a_real_holds_what_fp32_computes_and_little_more) {
  const auto expect_around = [](Real range, float computed) {
    EXPECT_LE(range.low(), computed);
    EXPECT_GE(range.high(), computed);
    EXPECT_LE(range.high() - range.low(), std::abs(computed) * 2e-6);
  };
  expect_around(Real(0.1) * 3 / 7, 0.1F * (3.0F / 7));
  expect_around(sqrt(Real(2)) - 0.25, std::sqrt(2.0F) - 0.25F);
  expect_around(sim::sum_of(std::vector<Real>{0.1, 0.2, 0.7}), 0.7F + 0.2F + 0.1F);
  expect_around(abs(Real(-0.3)) + min(Real(1), 2) + max(Real(1), 2), 3.3F);
  expect_around(sign(Real(0) * 5), 0);
  expect_around(sign(Real(-1e-30)), -1);
  EXPECT_EQ(sign(Real(-1, 1)).high() - sign(Real(-1, 1)).low(), 2);
  EXPECT_EQ(abs(Real(-1, 2)).low(), 0);
  EXPECT_TRUE(std::isnan(sqrt(Real(-1)).low()));
}

TEST(OwnParts, a_run_that_could_not_have_failed_does_not_pass) {
  sim::UnderTest tested{.parts = {.optimizer = {OptimizerType::Lars, plain_adagrad<float>}}};
  EXPECT_TRUE(sim::fails(sim::check_scenario_text(kFloatScenario, tested), "nothing-checked"));
  EXPECT_TRUE(sim::fails(sim::check_scenario_text(std::string("batch_size = 0") + kFloatScenario),
                         "nothing-checked"));
  tested.parts.optimizer.replaces = OptimizerType::Adagrad;
  tested.formula = plain_adagrad<Real>;
  EXPECT_TRUE(sim::passes(sim::check_scenario_text(kFloatScenario, tested)));
  EXPECT_TRUE(sim::fails(
      sim::check_scenario_text(std::string("eval_steps = [99]") + kFloatScenario, tested),
      "nothing-checked"));
  tested.formula = [](const RowUpdate<Real>& row) {
    plain_adagrad(row);
    row.weights[0] /= 0;
  };
  EXPECT_TRUE(sim::fails(sim::check_scenario_text(kFloatScenario, tested), "nothing-checked"));
}

TEST(OwnParts, a_split_rule_that_cut_nothing_does_not_pass) {
  const sim::UnderTest tested{.parts = {.split_rule = std::make_shared<SplitRule>()}};
  const auto check = [&](const std::string& sharding_type, std::int32_t world_size) {
    return sim::check_scenario_text(
        "[[tables]]\nname = 't'\nnum_embeddings = 9\nembedding_dim = 4\nsharding_type = " +
            sharding_type,
        tested, {.world_sizes = {world_size}, .schedule_count = 1});
  };
  EXPECT_TRUE(sim::passes(check("'row_wise'", 2)));
  EXPECT_TRUE(sim::fails(check("'row_wise'", 1), "nothing-checked"));
  EXPECT_TRUE(sim::fails(check("'table_wise'", 2), "nothing-checked"));
}

TEST(OwnParts, refuses_what_cannot_be_checked) {
  sim::UnderTest tested{.formula = plain_adagrad<Real>};
  const auto check = [&] { return sim::check_scenario_text(kFloatScenario, tested); };
  EXPECT_THAT(check, is_refused_with("no optimizer"));
  tested.parts.optimizer.update = plain_adagrad<float>;
  tested.bit_exact = true;
  EXPECT_THAT(check, is_refused_with("bit_exact"));
  EXPECT_THAT([] { return sim::check_scenario_text("stepz = 1"); }, is_refused_with("steps"));
  EXPECT_THAT([] { return sim::check_generated({}, {.count = 0}); },
              is_refused_with("0 scenarios"));
  EXPECT_THAT([] { return sim::check_generated({}, {.world_sizes = {0}}); },
              is_refused_with("0 ranks"));
}

}  // namespace
}  // namespace shardsim::test
