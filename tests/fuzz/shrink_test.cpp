#include "shardsim/fuzz/shrink/shrink.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim::fuzz {
namespace {

Case crowded_case() {
  return {parse_scenario(R"(
    world_size = 6
    local_world_size = 3
    steps = 4
    batch_size = [5, 2]
    seed = 77
    pipeline = "sparse_dist"
    optimizer = { type = "adam", weight_decay = 0.25 }
    faults = { slow_rank = 4 }
    pools = [{ name = "p", pool_size = 8, dim = 2 }]
    [[tables]]
    name = "other"
    num_embeddings = 40
    embedding_dim = 8
    managed_collision = { mch_size = 7 }
    [[tables]]
    name = "guilty"
    num_embeddings = 9
    embedding_dim = 12
    feature_names = ["x", "y"]
    pooling = "mean"
    weighted = true
    samples_per_bag = 2
    sharding_type = "row_wise"
    ranks = [5, 1, 3])"),
          321};
}

// Stands for a fault that needs a mean table, a second rank, and the same id twice in a bag there.
Trial meets_the_fault(const Case& candidate) {
  const Scenario& scenario = candidate.scenario;
  try {
    preflight(scenario);
  } catch (const InputError&) {
    return Trial::DoesNot;
  }
  const auto& tables = scenario.embeddings.tables;
  if (std::ranges::count(tables, Pooling::Mean, &TableConfig::pooling) == 0) return Trial::DoesNot;
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(scenario);
  while (const std::optional<StepInputs> step = loader->next()) {
    const JaggedBatch& batch = step->ranks.back().features;
    auto id = batch.values.begin();
    for (const std::int32_t length : batch.lengths) {
      const bool repeats = count_of(std::set(id, id + length)) < length;
      if (repeats && scenario.world_size > 1) return Trial::StillFails;
      id += length;
    }
  }
  return Trial::DoesNot;
}

TEST(Shrinker, leaves_only_what_the_failure_needs) {
  ASSERT_EQ(meets_the_fault(crowded_case()), Trial::StillFails);
  const Case smallest = shrink(crowded_case(), meets_the_fault);
  EXPECT_EQ(smallest.schedule_seed, 0);
  EXPECT_EQ(to_toml(smallest.scenario), to_toml(parse_scenario(R"(
    [[tables]]
    name = "guilty"
    num_embeddings = 1
    embedding_dim = 1
    pooling = "mean"
    sharding_type = "data_parallel"
    [[batches]]
    rank = 1
    features = { guilty = [[0, 0]] })")));
}

TEST(Shrinker, gives_up_when_told_to_and_keeps_the_last_failure) {
  int attempts = 0;
  const Case smallest = shrink(crowded_case(), [&](const Case& candidate) {
    return ++attempts < 5 ? meets_the_fault(candidate) : Trial::GiveUp;
  });
  EXPECT_EQ(attempts, 5);
  EXPECT_EQ(meets_the_fault(smallest), Trial::StillFails);
}

TEST(WrittenBatches, give_the_run_that_the_synthetic_data_gave) {
  Scenario scenario = crowded_case().scenario;
  scenario.embeddings.tables[0].sharding_type = ShardingType::RowWise;
  const RunResult inputs = run_scenario(scenario);
  write_out_batches(scenario);
  // The text has no batch_size, so the pool too has to take its sizes from the batches.
  const RunResult written = run_scenario(parse_scenario(to_toml(scenario)));
  EXPECT_TRUE(written.ok);
  EXPECT_EQ(scenario.batches.size(), 24);
  EXPECT_EQ(written.verdict.digest, inputs.verdict.digest);
}

TEST(ShuffledKeys, come_in_many_orders_and_change_no_result) {
  Scenario scenario = crowded_case().scenario;
  const RunResult ordered = run_scenario(scenario);
  scenario.data.shuffle_keys = true;
  const RunResult shuffled = run_scenario(scenario);
  EXPECT_TRUE(shuffled.ok);
  EXPECT_EQ(shuffled.verdict.digest, ordered.verdict.digest);
  std::set<std::vector<std::string>> orders;
  const StepInputs step = make_batch_loader(scenario)->next().value();
  for (const RankInputs& batch : step.ranks) orders.insert(batch.features.keys);
  EXPECT_GT(orders.size(), 2);
  EXPECT_THAT(orders, testing::Each(testing::UnorderedElementsAre("other", "x", "y", "unread")));
}

}  // namespace
}  // namespace shardsim::sim::fuzz
