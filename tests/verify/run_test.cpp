#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kUnevenMch = "fixtures/scenarios/mch-light.toml";
constexpr const char* kDlrmV2 = "fixtures/scenarios/dlrm-v2.toml";

class UnevenMch : public testing::TestWithParam<int> {};

TEST_P(UnevenMch, passes_on_each_of_sixteen_worlds) {
  const Scenario scenario = load_scenario(kUnevenMch);
  for (std::int32_t world_size = GetParam(); world_size <= 128; world_size += 8) {
    EXPECT_TRUE(passes(run_scenario(with_world(scenario, world_size))));
  }
}

INSTANTIATE_TEST_SUITE_P(UpTo128Ranks, UnevenMch, testing::Range(1, 9));

TEST(Run, two_ranks_split_the_slots_evenly_and_agree_on_their_total) {
  const TableSummary table = run_scenario(load_scenario(kUnevenMch)).verdict.tables.at(0);
  EXPECT_THAT(table.shards,
              ElementsAre(Tile{0, {0, 0}, {2046, 64}}, Tile{1, {2046, 0}, {2045, 64}}));
  EXPECT_THAT(table.zch_sizes, ElementsAre(1535, 1535));
  EXPECT_THAT(table.published_zch_sizes, ElementsAre(3070, 3070));
}

TEST(Run, a_size_rebuilt_from_a_local_one_is_caught_only_where_shards_differ) {
  const RunOptions faulty{.inject = "mch-global-size-from-local"};
  const RunResult result = run_scenario(load_scenario(kUnevenMch), faulty);
  ASSERT_FALSE(result.verdict.findings.empty());
  EXPECT_EQ(result.verdict.findings[0].check, "global-size-agreement");
  EXPECT_THAT(result.verdict.findings[0].message, AllOf(HasSubstr("3070"), HasSubstr("3068")));

  const Scenario even = load_scenario(kUnevenMch, {"tables.item.num_embeddings=4096",
                                                   "tables.item.managed_collision.mch_size=1024"});
  EXPECT_TRUE(passes(run_scenario(even, faulty)));
}

TEST(Run, the_digest_follows_the_seed_and_not_the_schedule) {
  Scenario scenario = with_world(load_scenario(kUnevenMch), 3);
  const std::uint64_t digest = run_scenario(scenario).verdict.digest;
  for (std::uint64_t seed = 1; seed <= 100; ++seed) {
    ASSERT_EQ(run_scenario(scenario, {.schedule_seed = seed}).verdict.digest, digest) << seed;
  }
  ++scenario.seed;
  EXPECT_NE(run_scenario(scenario).verdict.digest, digest);
}

TEST(Run, one_that_compares_nothing_is_not_ok) {
  for (const char* nothing : {"steps=0", "batch_size=0"}) {
    const RunResult result = run_scenario(load_scenario(kUnevenMch, {nothing}));
    EXPECT_TRUE(result.verdict.findings.empty());
    EXPECT_FALSE(result.ok);
  }
}

TEST(Run, five_billion_rows_are_trained_at_their_real_numbers) {
  const Scenario scenario = parse_scenario(R"(
    world_size = 3
    tables = [{ name = "t", num_embeddings = 5_000_000_000, embedding_dim = 4, sharding_type = "row_wise" }]
    batches = [{ step = 0, rank = 0, features = { t = [[4_294_967_297, 1], [4_999_999_999]] } }]
  )");
  Record record;
  EXPECT_TRUE(passes(run_scenario(scenario, {.record = &record})));
  EXPECT_THAT(record.tables.at(0).rows, ElementsAre(testing::Key(1), testing::Key(4'294'967'297),
                                                    testing::Key(4'999'999'999)));
}

TEST(Run, a_slow_rank_changes_nothing) {
  const RunResult slow = run_scenario(load_scenario(kUnevenMch, {"faults.slow_rank=1"}));
  EXPECT_TRUE(passes(slow));
  EXPECT_EQ(slow.verdict.digest, run_scenario(load_scenario(kUnevenMch)).verdict.digest);
}

TEST(Run, a_rank_that_dies_at_any_point_is_named) {
  Scenario scenario = load_scenario(
      kUnevenMch, {"faults.dead_rank=1", "steps=2", "batch_size=2", "pipeline=sparse_dist"});
  for (;; ++scenario.faults.dies_at_operation) {
    const RunResult result = run_scenario(scenario);
    if (result.ok) break;
    ASSERT_EQ(result.verdict.findings.size(), 1);
    EXPECT_EQ(result.verdict.findings[0].check, "rank-error");
    EXPECT_THAT(result.verdict.findings[0].message, HasSubstr("rank 1"));
  }
  EXPECT_GT(scenario.faults.dies_at_operation, 100);
}

TEST(Run, dlrm_v2_is_verified_at_its_real_size) {
  EXPECT_TRUE(passes(run_scenario(with_world(load_scenario(kDlrmV2), 16))));
}

TEST(Run, metadata_alone_checks_layouts_and_skips_the_numbers) {
  const RunResult result =
      run_scenario(with_world(load_scenario(kDlrmV2), 256), {.metadata_only = true});
  EXPECT_TRUE(passes(result));
  EXPECT_EQ(check_named(result, "global-size-agreement").status, CheckStatus::Pass);
  EXPECT_EQ(check_named(result, "reference-forward").status, CheckStatus::Skipped);
}

}  // namespace
}  // namespace shardsim::sim
