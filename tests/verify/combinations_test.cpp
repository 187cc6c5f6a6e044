// Sharding type × pooling × weighted × kernel × optimizer, on awkward sizes.
#include <gtest/gtest.h>

#include <tuple>

#include "shardsim/core/names.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

class Combination : public testing::TestWithParam<std::tuple<int, int>> {
 protected:
  static Scenario scenario_of(std::int32_t world_size, Pooling pooling, bool weighted,
                              ComputeKernel kernel) {
    const auto type = static_cast<ShardingType>(std::get<0>(GetParam()));
    const bool has_blocks = type == ShardingType::ColumnWise ||
                            type == ShardingType::TableColumnWise ||
                            type == ShardingType::GridShard;
    Scenario scenario{.world_size = world_size,
                      .local_world_size = world_size % 2 == 0 ? world_size / 2 : world_size,
                      .steps = 3,
                      .batch_sizes = {3, 2}};
    scenario.embeddings.tables = {
        {.name = "item",
         .num_embeddings = 13,
         .embedding_dim = 12,
         .pooling = pooling,
         .weighted = weighted,
         .optimizer = {.type = static_cast<OptimizerType>(std::get<1>(GetParam()))},
         .compute_kernel = kernel,
         .sharding_type = type,
         .min_partition = has_blocks ? 4 : 0}};
    return scenario;
  }

  static void expect_verified(const Scenario& scenario) {
    const RunResult result = run_scenario(scenario);
    ASSERT_TRUE(passes(result));
    EXPECT_EQ(result.verdict.verified_steps, scenario.steps);
    const CheckResult& update = check_named(result, "reference-update");
    EXPECT_GT(update.exact + update.bounded, 10 * update.inconclusive);
    EXPECT_EQ(check_named(result, "fused-kernel-parity").status, CheckStatus::Pass);
  }
};

TEST_P(Combination, matches_the_oracle_in_weights_and_state_or_is_refused_in_preflight) {
  for (const std::int32_t world_size : {1, 2, 3, 4, 6, 8}) {
    for (const Pooling pooling : {Pooling::Sum, Pooling::Mean, Pooling::None}) {
      for (const bool weighted : {false, true}) {
        for (const ComputeKernel kernel : {ComputeKernel::Fused, ComputeKernel::Dense}) {
          SCOPED_TRACE(testing::Message() << name_of(pooling) << (weighted ? ", weighted, " : ", ")
                                          << name_of(kernel) << " on " << world_size);
          const Scenario scenario = scenario_of(world_size, pooling, weighted, kernel);
          if (pooling == Pooling::None && weighted) {
            EXPECT_THROW(preflight(scenario), InputError);
          } else {
            expect_verified(scenario);
          }
        }
      }
    }
  }
}

std::string combination_name(const testing::TestParamInfo<std::tuple<int, int>>& info) {
  return std::string(names_of<ShardingType>()[std::get<0>(info.param)]) + "_" +
         std::string(names_of<OptimizerType>()[std::get<1>(info.param)]);
}

INSTANTIATE_TEST_SUITE_P(
    All, Combination,
    testing::Combine(testing::Range(0, static_cast<int>(names_of<ShardingType>().size())),
                     testing::Range(0, static_cast<int>(names_of<OptimizerType>().size()))),
    combination_name);

}  // namespace
}  // namespace shardsim::sim
