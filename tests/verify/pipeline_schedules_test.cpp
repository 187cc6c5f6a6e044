#include <gtest/gtest.h>

#include <set>

#include "shardsim/core/names.h"
#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

// Float arithmetic, so that any change in the order of a sum would change the digest. The cache is
// far smaller than the table, and the collision table evicts at every step.
Scenario pipelined(PipelineType type) {
  Scenario scenario = parse_scenario(R"(
    world_size = 2
    steps = 5
    batch_size = [3, 2]
    arithmetic = "float"
    optimizer = { type = "rowwise_adagrad", learning_rate = 0.1 }

    [[tables]]
    name = "cached"
    num_embeddings = 23
    embedding_dim = 4
    sharding_type = "row_wise"
    pooling = "mean"
    feature_processor = { max_length = 4 }

    [[tables]]
    name = "managed"
    num_embeddings = 9
    embedding_dim = 2
    sharding_type = "row_wise"
    managed_collision = { kind = "mch", eviction_policy = "lru", eviction_interval = 1 }
  )");
  scenario.pipeline = type;
  return scenario;
}

std::string pipeline_name(const testing::TestParamInfo<PipelineType>& info) {
  return std::string(name_of(info.param));
}

class EveryPipeline : public testing::TestWithParam<PipelineType> {};

TEST_P(EveryPipeline, gives_one_result_over_1000_schedules) {
  // Semi-sync is held to the oracle's stale model, which every run checks, and to itself.
  Scenario reference =
      pipelined(GetParam() == PipelineType::SemiSync ? GetParam() : PipelineType::None);
  if (GetParam() == PipelineType::Eval) reference.eval_steps = {0, 1, 2, 3, 4};
  const std::uint64_t digest = run_scenario(reference).verdict.digest;

  const Scenario scenario = pipelined(GetParam());
  std::set<std::uint64_t> interleavings;
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    const RunResult result = run_scenario(scenario, {.schedule_seed = seed});
    ASSERT_TRUE(passes(result));
    ASSERT_EQ(result.verdict.digest, digest) << "schedule " << seed;
    interleavings.insert(result.schedule_fingerprint);
  }
  EXPECT_GT(interleavings.size(), 900);
}

TEST_P(EveryPipeline, runs_data_shorter_than_its_depth) {
  Scenario scenario = pipelined(GetParam());
  for (scenario.steps = 1; scenario.steps < 4; ++scenario.steps) {
    const RunResult result = run_scenario(scenario);
    EXPECT_TRUE(passes(result));
    EXPECT_EQ(result.verdict.verified_steps, scenario.steps);
  }
}

INSTANTIATE_TEST_SUITE_P(All, EveryPipeline,
                         testing::Values(PipelineType::Base, PipelineType::SparseDist,
                                         PipelineType::Prefetch, PipelineType::SemiSync,
                                         PipelineType::Staged, PipelineType::Eval),
                         pipeline_name);

TEST(SemiSync, is_stale_from_start_batch_on_and_not_before) {
  const std::uint64_t fresh = run_scenario(pipelined(PipelineType::None)).verdict.digest;
  Scenario scenario = pipelined(PipelineType::SemiSync);
  for (scenario.start_batch = 0; scenario.start_batch < scenario.steps; ++scenario.start_batch) {
    const RunResult result = run_scenario(scenario);
    EXPECT_TRUE(passes(result));
    EXPECT_EQ(result.verdict.digest == fresh, scenario.start_batch == scenario.steps - 1);
  }
}

struct StreamWait {
  PipelineType pipeline;
  const char* label;
};

void PrintTo(const StreamWait& wait, std::ostream* out) { *out << wait.label; }

class EveryWait : public testing::TestWithParam<StreamWait> {};

TEST_P(EveryWait, is_missed_under_any_schedule_when_dropped) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const RunResult result =
        run_scenario(pipelined(GetParam().pipeline),
                     {.schedule_seed = seed, .dropped_waits = {GetParam().label}});
    EXPECT_EQ(check_named(result, "happens-before").status, CheckStatus::Fail) << seed;
  }
}

std::string wait_name(const testing::TestParamInfo<StreamWait>& info) {
  std::string name = std::string(name_of(info.param.pipeline)) + "_" + info.param.label;
  std::ranges::replace(name, ' ', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(
    All, EveryWait,
    testing::Values(StreamWait{PipelineType::Base, "input dist waits for copy"},
                    StreamWait{PipelineType::SparseDist, "input dist waits for copy"},
                    StreamWait{PipelineType::SparseDist, "lookup waits for input dist"},
                    StreamWait{PipelineType::Prefetch, "input dist waits for copy"},
                    StreamWait{PipelineType::Prefetch, "prefetch waits for input dist"},
                    StreamWait{PipelineType::Prefetch, "prefetch waits for lookup"},
                    StreamWait{PipelineType::Prefetch, "lookup waits for prefetch"},
                    StreamWait{PipelineType::SemiSync, "input dist waits for copy"},
                    StreamWait{PipelineType::SemiSync, "lookup waits for input dist"},
                    StreamWait{PipelineType::Staged, "stage waits for the one before"},
                    StreamWait{PipelineType::Staged, "main waits for the last stage"},
                    StreamWait{PipelineType::Eval, "input dist waits for copy"},
                    StreamWait{PipelineType::Eval, "lookup waits for input dist"}),
    wait_name);

}  // namespace
}  // namespace shardsim::sim
