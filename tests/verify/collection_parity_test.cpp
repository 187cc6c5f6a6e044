#include "shardsim/verify/collection_parity.h"

#include <gmock/gmock.h>

#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

Scenario with_collection(const std::string& keys = "") {
  return parse_scenario(keys + R"(
    world_size = 3
    steps = 3
    optimizer = { type = "adam" }
    collection = { frozen_tables = ["still"] }
    tables = [
      { name = "moving", num_embeddings = 9, embedding_dim = 4, sharding_type = "row_wise" },
      { name = "still", num_embeddings = 5, embedding_dim = 2, weighted = true }])");
}

TEST(CollectionParity, holds_with_pretrained_files_of_many_forms_on_either_device) {
  for (int seed = 1; seed <= 24; ++seed) {
    const RunResult result =
        run_scenario(with_collection("seed = " + std::to_string(seed)),
                     {.device = seed > 20 ? ComputeDevice::CudaEmu : ComputeDevice::Cpu});
    EXPECT_TRUE(passes(result)) << seed;
    EXPECT_GT(check_named(result, kCollectionParity).compared, 0);
  }
}

TEST(CollectionParity, fails_if_one_output_is_not_that_of_the_verified_run) {
  const Scenario scenario = with_collection();
  Record record;
  ASSERT_TRUE(passes(run_scenario(scenario, {.record = &record})));
  record.steps[2].ranks[1][0].output.values.back() += 1;
  Verdict verdict;
  check_collection_parity(scenario, {}, record, verdict);
  ASSERT_EQ(verdict.findings.size(), 1);
  EXPECT_EQ(verdict.findings[0].check, kCollectionParity);
  EXPECT_EQ(verdict.findings[0].table, "moving");
  EXPECT_EQ(verdict.findings[0].ranks, std::vector{1});
}

TEST(CollectionParity, a_users_own_stages_hold_only_with_their_waits) {
  for (const std::string pipeline : {"none", "prefetch"}) {
    Scenario scenario = with_collection("eval_steps = [1]\npipeline = '" + pipeline + "'");
    scenario.collection.emplace();
    scenario.steps = 5;
    EXPECT_TRUE(passes(run_scenario(scenario, {})));
    for (const std::string wait :
         {"splits wait for the last ids", "backward waits for gradients"}) {
      const RunResult result = run_scenario(scenario, {.dropped_waits = {wait}});
      ASSERT_EQ(result.verdict.findings.size(), 1) << wait;
      EXPECT_EQ(result.verdict.findings[0].check, "happens-before");
    }
  }
}

TEST(CollectionParity, is_unchecked_where_the_class_cannot_do_the_same) {
  const RunResult result = run_scenario(with_collection(R"(pipeline = "semi_sync")"), {});
  ASSERT_EQ(result.verdict.unchecked.size(), 1);
  EXPECT_EQ(result.verdict.unchecked[0].kind, "collection");
}

TEST(CollectionParity, refuses_to_freeze_a_table_that_is_not_there) {
  EXPECT_THROW(static_cast<void>(parse_scenario(R"(
    collection = { frozen_tables = ["u"] }
    tables = [{ name = "t", num_embeddings = 9, embedding_dim = 4 }])")),
               InputError);
}

}  // namespace
}  // namespace shardsim::sim
