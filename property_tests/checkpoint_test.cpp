// Saving on some ranks and going on with others gives the uninterrupted run, or its conversion.
#include <gtest/gtest.h>

#include <algorithm>

#include "property_tests/property.h"

namespace shardsim::sim {
namespace {

TEST(AcrossACheckpoint, exact_arithmetic_gives_the_uninterrupted_run_bit_for_bit) {
  for_all_worlds(
      [](Choices& choices, std::int32_t world_size) {
        Scenario scenario = generate_scenario(
            choices, world_size,
            {Feature::Checkpoints, Feature::Hosts, Feature::ExplicitShards, Feature::HugeTables});
        scenario.arithmetic = Arithmetic::Exact;
        scenario.checkpoint->sharding_group_size.reset();
        const RunOptions options = any_schedule(choices);
        Scenario uninterrupted = scenario;
        uninterrupted.checkpoint.reset();
        require(require_clean_run(scenario, options).verdict.digest ==
                    require_clean_run(uninterrupted, options).verdict.digest,
                "the digest differs from the uninterrupted run's", scenario, options);
      },
      60);
}

std::string conversions_reached(Features features) {
  features.insert({Feature::Checkpoints, Feature::Optimizers});
  std::string warnings;
  for_all_worlds(
      [&](Choices& choices, std::int32_t world_size) {
        const Scenario scenario = generate_scenario(choices, world_size, features);
        const RunOptions options = any_schedule(choices);
        const Verdict verdict = require_clean_run(scenario, options).verdict;
        require(verdict.checks.back().compared > 0 && verdict.verified_steps == scenario.steps,
                "the checkpoint or a step was not verified", scenario, options);
        for (const Warning& warning : verdict.warnings) warnings += warning.message;
      },
      60);
  return warnings;
}

TEST(AcrossACheckpoint, mch_residents_and_history_move_as_the_oracle_says) {
  const std::string warnings = conversions_reached({Feature::Mch, Feature::Pipelines});
  for (const char* change : {"lose their embedding", "start afresh", "awaiting", "row-wise"}) {
    EXPECT_NE(warnings.find(change), std::string::npos) << change;
  }
}

TEST(AcrossACheckpoint, mpzch_residents_move_as_the_oracle_says) {
  EXPECT_NE(conversions_reached({Feature::Mpzch}).find("move to new slots"), std::string::npos);
}

TEST(AcrossACheckpoint, plain_hashing_moves_no_row) {
  EXPECT_EQ(conversions_reached({Feature::PlainHash}).find("move to new slots"), std::string::npos);
}

TEST(AcrossACheckpoint, diverged_replicas_are_kept_or_averaged) {
  const std::string warnings =
      conversions_reached({Feature::Replicas, Feature::Fp16Tables, Feature::PositionWeights});
  EXPECT_NE(warnings.find("rows averaged"), std::string::npos);
}

}  // namespace
}  // namespace shardsim::sim
