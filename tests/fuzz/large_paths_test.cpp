#include "shardsim/fuzz/generate/large_paths.h"

#include <gmock/gmock.h>

#include "shardsim/fuzz/shrink/shrink.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim::fuzz {
namespace {

TEST(Stretch, each_size_goes_far_beyond_the_usual) {
  CaseSize most;
  for (int number = 0; number < 400; ++number) {
    SeededChoices choices(Random(1).at(number));
    const Scenario scenario = generate_stretched(choices, 1, choose_stretch(choices));
    const TableConfig& table = scenario.embeddings.tables.front();
    most.ranks = std::max<std::int64_t>(most.ranks, scenario.world_size);
    most.tables = std::max(most.tables, count_of(scenario.embeddings.tables));
    most.steps = std::max(most.steps, scenario.steps);
    most.width = std::max(most.width, table.embedding_dim);
    if (table.num_embeddings < 1 << 23) most.rows = std::max(most.rows, table.num_embeddings);
    if (!scenario.batches.empty()) continue;
    most.batch = std::max(most.batch, scenario.batch_sizes.front());
    most.bag = std::max(most.bag, scenario.data.tables.front().max_length);
  }
  EXPECT_GT(most.ranks, 64);
  EXPECT_GT(most.tables, 128);
  EXPECT_GT(most.steps, 512);
  EXPECT_GT(most.batch, 4096);
  EXPECT_GT(most.bag, 4096);
  EXPECT_GT(most.width, 1024);
  EXPECT_GT(most.rows, 1 << 20);
}

TEST(LoweredThresholds, are_saved_with_the_case_and_change_no_result) {
  for (std::int64_t number = 0; number < 60; ++number) {
    SeededChoices choices(Random(2).at(number));
    Scenario scenario = generate_scenario(choices, 3, choose_features(choices));
    const RunResult plain = run_scenario(scenario, {});
    scenario.tuning = choose_tuning(choices);
    const Scenario saved = parse_scenario(to_toml(scenario));
    ASSERT_TRUE(saved.tuning == scenario.tuning) << to_toml(scenario);
    const RunResult lowered = run_scenario(saved, {});
    EXPECT_TRUE(lowered.verdict.findings.empty()) << to_toml(scenario);
    EXPECT_EQ(lowered.verdict.digest, plain.verdict.digest) << to_toml(scenario);
  }
}

TEST(Around, runs_the_model_unchanged_on_each_world_size_with_its_own_first) {
  const Scenario model = parse_scenario(R"(
    world_size = 2
    steps = 300
    tables = [{ name = "t", num_embeddings = 50, embedding_dim = 4 }])");
  const CaseSpace space{.world_sizes = {1, 2, 3, 4, 3}, .around = model};
  std::int64_t number = 0;
  for (const std::int32_t size : {2, 4, 3, 1}) {
    EXPECT_EQ(to_toml(case_at(space, number).scenario), to_toml(with_world(model, size)));
    EXPECT_FALSE(is_unchanged_model(space, number + 1));
    number += 2;
  }
  EXPECT_FALSE(is_unchanged_model(space, number));
}

TEST(Around, starts_with_the_model_and_keeps_its_sizes_among_the_variations) {
  const CaseSpace space{.around = parse_scenario(R"(
    world_size = 2
    steps = 300
    batch_size = 2048
    tables = [{ name = "t", num_embeddings = 50, embedding_dim = 4 }])")};
  EXPECT_EQ(to_toml(case_at(space, 0).scenario), to_toml(space.around.value()));
  int with_steps = 0;
  int with_batch = 0;
  for (std::int64_t number = 1; number < 100; ++number) {
    const Scenario scenario = case_at(space, number).scenario;
    with_steps += scenario.steps == 300 ? 1 : 0;
    with_batch += scenario.batch_sizes == std::vector<std::int64_t>{2048} ? 1 : 0;
  }
  EXPECT_GT(with_steps, 3);
  EXPECT_GT(with_batch, 3);
}

std::vector<std::string> needs_after_shrinking(const Case& failing,
                                               bool (*fails)(const CaseSize&)) {
  const Case smallest = shrink(failing, [&](const Case& candidate) {
    try {
      preflight(candidate.scenario);
    } catch (const InputError&) {
      return Trial::DoesNot;
    }
    return fails(size_of(candidate.scenario)) ? Trial::StillFails : Trial::DoesNot;
  });
  return needs_of(size_of(smallest.scenario));
}

TEST(Needs, name_the_size_that_could_not_be_shrunk) {
  const Case failing{parse_scenario(R"(
    world_size = 3
    steps = 2
    batch_size = 2
    tuning = { radix_digit_bits = 1 }
    tables = [{ name = "t", num_embeddings = 500, embedding_dim = 16, bag_length = 400 }])")};
  EXPECT_THAT(needs_after_shrinking(failing, [](const CaseSize& size) { return size.bag > 256; }),
              testing::ElementsAre("257 ids in a bag"));
}

TEST(Needs, are_exact_far_from_a_power_of_two) {
  const Case failing{parse_scenario(R"(
    steps = 90
    batch_size = 200
    tables = [{ name = "t", num_embeddings = 900000, embedding_dim = 1, bag_length = 1 }])")};
  const auto fails = [](const CaseSize& size) {
    return size.steps >= 53 && size.batch >= 171 && size.rows >= 700'001;
  };
  EXPECT_THAT(needs_after_shrinking(failing, fails),
              testing::ElementsAre("53 steps", "171 samples in a batch", "700,001 rows"));
}

}  // namespace
}  // namespace shardsim::sim::fuzz
