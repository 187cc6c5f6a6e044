#include "shardsim/bugs/substitutes.h"

#include <gmock/gmock.h>

#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

Scenario generated_case(std::int64_t number) {
  SeededChoices choices(Random(7).at(number));
  const auto world_size = static_cast<std::int32_t>(choices.between(1, 4));
  return generate_scenario(choices, world_size, choose_features(choices));
}

// A fault must end as a finding or pass: never as bad input, a crash or a hang.
TEST(Substitute, gives_a_verdict_on_scenarios_that_it_was_not_made_for) {
  constexpr std::int64_t kCasesPerBug = 5;
  std::int64_t number = 0;
  std::int64_t caught = 0;
  for (const std::string& bug : injectable_bugs()) {
    for (std::int64_t i = 0; i < kCasesPerBug; ++i) {
      const Scenario scenario = generated_case(number++);
      EXPECT_NO_THROW(caught += run_scenario(scenario, {.inject = bug}).ok ? 0 : 1)
          << bug << " on\n"
          << to_toml(scenario);
    }
  }
  EXPECT_GT(caught, 0);
}

// Nothing here is split, shared, remapped, queued or kept in state.
TEST(Substitute, leaves_the_plainest_scenario_alone) {
  const Scenario plain = parse_scenario(R"(
    world_size = 1
    batch_size = 2
    tables = [{ name = "t", num_embeddings = 8, embedding_dim = 4 }])");
  const std::uint64_t digest = run_scenario(plain).verdict.digest;
  for (const std::string& bug : injectable_bugs()) {
    if (bug == "pipeline-batch-left-on-host") continue;  // It needs nothing but a plain loop.
    const RunResult result = run_scenario(plain, {.inject = bug});
    EXPECT_TRUE(passes(result)) << bug;
    EXPECT_EQ(result.verdict.digest, digest) << bug;
  }
}

TEST(Substitute, a_row_that_stops_the_kernel_is_traced_to_its_id) {
  const std::string bug = "uneven-boundaries-typed-like-lengths";
  const Scenario scenario = load_scenario(
      "fixtures/bugs/" + bug + "/scenario.toml",
      {"tables.item.num_embeddings=4000000000", "tables.item.row_sizes=[3000000000, 1000000000]",
       "batches[0].features.item=[[3500000000]]"});
  RunOptions options{.inject = bug};
  options.runs_unfused = false;  // Its kernel could stop the run before the model reports.
  const RunResult result = run_scenario(scenario, options);
  EXPECT_EQ(check_named(result, "shape-invariants").status, CheckStatus::Fail);
  EXPECT_EQ(check_named(result, "lossless-integers").status, CheckStatus::Fail);
  EXPECT_THAT(result.verdict.findings.at(0).message, testing::HasSubstr("should get 500000000"));
}

TEST(Substitute, an_unknown_id_is_refused) {
  EXPECT_THROW(static_cast<void>(run_scenario(generated_case(0), {.inject = "no-such-bug"})),
               InputError);
}

}  // namespace
}  // namespace shardsim::sim
