#include <gmock/gmock.h>

#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

Scenario on_forty_ranks() {
  return parse_scenario(R"(
    world_size = 40
    steps = 2
    batch_size = 8
    data = { bag_length = 1 }
    tables = [
      { name = "a", num_embeddings = 99, embedding_dim = 1, sharding_type = "row_wise" },
      { name = "b", num_embeddings = 30, embedding_dim = 1, sharding_type = "row_wise", pooling = "none" }])");
}

TEST(LargeWorld, ranks_send_no_bags_to_shards_that_they_have_no_ids_for) {
  Scenario dense = on_forty_ranks();
  dense.tuning.dense_exchange_ranks = 40;
  const RunResult all = run_scenario(dense, {});
  const RunResult few = run_scenario(on_forty_ranks(), {});
  EXPECT_TRUE(passes(all));
  EXPECT_TRUE(passes(few));
  EXPECT_EQ(few.verdict.digest, all.verdict.digest);
  EXPECT_LT(few.moved_bytes, all.moved_bytes * 2 / 3);
}

TEST(LargeWorld, every_rank_s_layout_is_compared) {
  const RunResult result = run_scenario(on_forty_ranks(), {.metadata_only = true});
  EXPECT_TRUE(passes(result));
  // For each rank and table: the layout with another rank's, and the storage with the layout.
  EXPECT_EQ(check_named(result, "global-size-agreement").compared, 40 * 2 * 2);
}

}  // namespace
}  // namespace shardsim::sim
