
#include <gtest/gtest.h>

#include "shardsim/fuzz/generate/generator.h"

namespace shardsim::sim {
namespace {

Scenario wide_replicated_table(std::int64_t bag_length) {
  Scenario scenario{.world_size = 8};
  scenario.steps = 20;
  scenario.batch_sizes = {5};
  scenario.eval_steps = {1, 19};
  scenario.embeddings.tables = {{.name = "t", .num_embeddings = 100, .embedding_dim = 256}};
  scenario.embeddings.tables[0].feature_names = {"t"};
  scenario.embeddings.tables[0].sharding_type = ShardingType::DataParallel;
  scenario.data.tables = {{.min_length = bag_length, .max_length = bag_length}};
  return scenario;
}

TEST(WorkLimit, large_sizes_that_meet_are_cut_to_a_legal_scenario) {
  Scenario scenario = wide_replicated_table(300);
  EXPECT_EQ(work_of(scenario), 491'520'000);
  limit_work(scenario);
  EXPECT_LE(work_of(scenario), kMostGeneratedWork);
  EXPECT_EQ(scenario.eval_steps, std::vector<std::int64_t>{1});
  EXPECT_NO_THROW(preflight(scenario));
}

TEST(WorkLimit, one_large_size_alone_is_kept) {
  Scenario scenario = wide_replicated_table(300);
  scenario.embeddings.tables[0].embedding_dim = 4;
  limit_work(scenario);
  EXPECT_EQ(scenario.data.tables[0].max_length, 300);
  EXPECT_EQ(scenario.steps, 20);
}

TEST(WorkLimit, the_generator_keeps_to_it) {
  for (int number = 0; number < 500; ++number) {
    SeededChoices choices(Random(1).at(number));
    const Scenario scenario =
        generate_scenario(choices, 4, {Feature::LargeSizes, Feature::Replicas});
    ASSERT_LE(work_of(scenario), kMostGeneratedWork) << "case " << number;
  }
}

}  // namespace
}  // namespace shardsim::sim
