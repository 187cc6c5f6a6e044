// A split rule of one's own, through every check.
#include <shardsim/gtest.h>

#include <algorithm>
#include <iostream>

using namespace shardsim;

namespace {

// Shards differ by at most one row, where the library's last ones may be empty.
struct BalancedRows : SplitRule {
  std::vector<Range> split_rows(std::int64_t row_count, std::int32_t shard_count) const override {
    const auto start_of = [&](std::int64_t shard) {
      return row_count / shard_count * shard + std::min(shard, row_count % shard_count);
    };
    std::vector<Range> shards(shard_count);
    for (std::int32_t i = 0; i < shard_count; ++i) shards[i] = {start_of(i), start_of(i + 1)};
    return shards;
  }
};

TEST(BalancedRows, passes_on_our_model_and_on_generated_ones) {
  const sim::UnderTest rule{.parts = {.split_rule = std::make_shared<BalancedRows>()}};
  EXPECT_TRUE(
      sim::passes(sim::check_scenario_file("model.toml", rule, {.world_sizes = {2, 3, 7}})));
  EXPECT_TRUE(sim::passes(sim::check_generated(rule, {.count = 50})));
}

// It forgets the remainder.
struct EqualRows : SplitRule {
  std::vector<Range> split_rows(std::int64_t row_count, std::int32_t shard_count) const override {
    const std::int64_t size = row_count / shard_count;
    std::vector<Range> shards(shard_count);
    for (std::int32_t i = 0; i < shard_count; ++i) shards[i] = {size * i, size * (i + 1)};
    return shards;
  }
};

TEST(EqualRows, passes_on_our_model_but_loses_rows_of_others) {
  const sim::UnderTest rule{.parts = {.split_rule = std::make_shared<EqualRows>()}};
  EXPECT_TRUE(sim::passes(sim::check_scenario_file("model.toml", rule)));
  const sim::Outcome outcome = sim::check_generated(rule);
  EXPECT_TRUE(sim::fails(outcome, "exact-cover"));
  std::cout << outcome.message << '\n';
}

}  // namespace
