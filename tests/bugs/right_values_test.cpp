// Holds each fixture's clean run to the values that its bug.toml calls right.
#include <gmock/gmock.h>

#include <cmath>

#include "shardsim/scenario/format/format.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::SizeIs;
using Extents = std::array<std::int64_t, 2>;

class CleanRun {
 public:
  explicit CleanRun(const std::string& bug, const std::string& file = "scenario.toml",
                    const std::vector<std::string>& overrides = {})
      : result(run_scenario(load_scenario("fixtures/bugs/" + bug + "/" + file, overrides),
                            {.record = &record})) {
    EXPECT_TRUE(passes(result)) << bug;
  }

  [[nodiscard]] const TableSummary& table(std::size_t index = 0) const {
    return result.verdict.tables.at(index);
  }
  [[nodiscard]] const RecordedLookup& lookup(std::size_t index = 0, std::size_t step = 0,
                                             std::size_t rank = 0) const {
    return record.steps.at(step).ranks.at(rank).at(index);
  }
  [[nodiscard]] const std::vector<float>& output(std::size_t index = 0) const {
    return lookup(index).output.values;
  }
  [[nodiscard]] std::vector<std::int64_t> shards(Extents Tile::*field, std::size_t axis) const {
    std::vector<std::int64_t> values;
    for (const Tile& tile : table().shards) values.push_back((tile.*field)[axis]);
    return values;
  }

  Record record;
  RunResult result;
};

TEST(RightValue, of_row_shards) {
  EXPECT_THAT(CleanRun("rw-fewer-rows-than-ranks").shards(&Tile::sizes, 0),
              ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(CleanRun("ckpt-empty-shard-displaces-real-shard").shards(&Tile::offsets, 0),
              ElementsAre(0, 2, 4, 6));
  EXPECT_THAT(CleanRun("2d-state-built-over-global-group").shards(&Tile::offsets, 0),
              ElementsAre(0, 8));
  const CleanRun uneven("mch-global-size-from-local");
  EXPECT_THAT(uneven.table().zch_sizes, ElementsAre(1535, 1535));
  EXPECT_THAT(uneven.table().published_zch_sizes, ElementsAre(3070, 3070));
}

TEST(RightValue, of_column_shards) {
  const CleanRun narrow("cw-shard-allocated-at-full-width");
  EXPECT_THAT(narrow.shards(&Tile::offsets, 1), ElementsAre(0, 32));
  EXPECT_THAT(narrow.shards(&Tile::sizes, 1), ElementsAre(32, 32));
  EXPECT_EQ(narrow.lookup().output.width, 64);
  const CleanRun placed("cw-manual-plan-drops-columns");
  EXPECT_THAT(placed.shards(&Tile::offsets, 1), ElementsAre(0, 256));
  EXPECT_THAT(placed.shards(&Tile::sizes, 1), ElementsAre(256, 256));
}

TEST(RightValue, of_global_sizes) {
  const CleanRun whole("ckpt-rank-without-shard-reports-empty-shape");
  EXPECT_THAT(whole.table().shards, ElementsAre(Tile{0, {0, 0}, {16, 8}}));
  const CleanRun own_sizes("mch-one-size-overrides-per-feature-sizes", "mended.toml");
  EXPECT_EQ(own_sizes.table(0).global_size[0], 39060);
  EXPECT_EQ(own_sizes.table(1).global_size[0], 3);
}

TEST(RightValue, of_pooled_outputs) {
  EXPECT_THAT(CleanRun("mean-divided-per-shard").output(), ElementsAre(2, 2, 2, 2));
  EXPECT_THAT(CleanRun("mean-divisor-overwrites-input-lengths").output(),
              ElementsAre(2, 2, 2, 2, 3, 3, 3, 3));
  const CleanRun grouped("grouped-outputs-labelled-in-config-order");
  EXPECT_THAT(grouped.output(1), ElementsAre(2, 2, 2, 2));
  EXPECT_THAT(grouped.output(2), ElementsAre(3, 3, 3, 3));
}

TEST(RightValue, of_variable_batches) {
  const CleanRun dense("vbe-dense-groups-ignore-shared-output");
  EXPECT_EQ(dense.output(0), std::vector<float>(12, 1));
  EXPECT_EQ(dense.output(1), std::vector<float>(12, 2));
  const CleanRun repeated("vbe-permute-sized-from-input");
  EXPECT_EQ(repeated.table(0).activity.ids, 8);
  EXPECT_EQ(repeated.table(1).activity.ids, 8);
  const CleanRun remapped("vbe-remap-drops-batch-sizes");
  EXPECT_EQ(remapped.table().activity.ids, 1 + 3);
  EXPECT_EQ(remapped.lookup(0).output.count, 3);
  EXPECT_EQ(remapped.lookup(1).output.count, 3);
  EXPECT_EQ(CleanRun("vbe-twrw-host-without-tables").lookup(0, 0, 2).output.count, 3);
}

std::vector<std::int64_t> hits_in_last_step(const std::string& bug) {
  const CleanRun run(bug);
  std::vector<std::int64_t> hits;
  for (const std::vector<std::int64_t>& bag : run.lookup(0, 1).remapped.value()) {
    hits.push_back(count_of(bag) - std::ranges::count(bag, kNoRow));
  }
  return hits;
}

TEST(RightValue, of_managed_collision) {
  EXPECT_THAT(hits_in_last_step("mch-offsets-stale-after-dropping-misses"), ElementsAre(1, 0, 1));
  EXPECT_THAT(hits_in_last_step("mch-miss-mask-per-id-applied-per-sample"),
              ElementsAre(1, 0, 1, 0));
  const TableActivity read_only = CleanRun("mch-dedup-moves-ids-between-features").table().activity;
  EXPECT_EQ(read_only.ids, 8);
  EXPECT_EQ(read_only.misses, 6);
  const CleanRun named("mch-table-name-used-as-feature-name", "mended.toml");
  EXPECT_EQ(named.table().name, "t_cat_0");
  EXPECT_EQ(named.table().activity.ids, 2);
}

TEST(RightValue, of_the_eviction_clock) {
  // Until the first round nobody is resident, so every id misses.
  const auto admitted = [](const char* steps) {
    const CleanRun run("mch-eval-advances-eviction-clock", "scenario.toml", {steps});
    return run.table().activity.ids - run.table().activity.misses;
  };
  EXPECT_EQ(admitted("steps=6"), 0);
  EXPECT_GT(admitted("steps=7"), 0);
}

TEST(RightValue, of_ids) {
  const CleanRun replaced("bucketize-id-past-table-has-no-rank");
  EXPECT_EQ(replaced.table().activity.replaced_ids, 1);
  EXPECT_THAT(replaced.lookup().remapped.value(), ElementsAre(ElementsAre(0)));
  const CleanRun wide("uneven-boundaries-typed-like-lengths");
  EXPECT_EQ(wide.output(), wide.record.tables[0].rows.at(1'000'000'000).initial);
  EXPECT_THAT(CleanRun("fp-bag-longer-than-max-length", "mended.toml").lookup().ids,
              ElementsAre(SizeIs(10)));
}

TEST(RightValue, of_rowwise_adagrad) {
  const CleanRun run("rowwise-adagrad-squares-the-mean");
  const std::vector<float>& gradient = run.lookup().grad.value().values;
  const float scale = -0.1F * std::sqrt(2.0F) / std::hypot(gradient[0], gradient[1]);
  EXPECT_THAT(
      run.record.tables[0].rows.at(0).final,
      ElementsAre(FloatNear(scale * gradient[0], 1e-6F), FloatNear(scale * gradient[1], 1e-6F)));
}

TEST(RightValue, of_position_weights) {
  const CleanRun split("fp-positions-counted-after-row-split");
  EXPECT_THAT(split.lookup(0, 1).weights.value().at(0), Each(testing::Ne(1)));

  // The rows are all 1 and one column wide, so a position's gradient is the output's.
  const CleanRun run("fp-weight-gradient-divided-twice");
  const float mean =
      (run.lookup(0, 0, 0).grad->values[0] + run.lookup(0, 0, 1).grad->values[0]) / 2;
  EXPECT_THAT(run.lookup(0, 1).weights.value(),
              ElementsAre(ElementsAre(testing::FloatEq(1 - mean / 128))));
}

TEST(RightValue, of_steps) {
  for (const auto& [bug, steps] : {std::pair("pipeline-ranks-run-out-at-different-steps", 2),
                                   std::pair("pipeline-polls-exhausted-loader", 3),
                                   std::pair("pipeline-hybrid-loses-queued-eval-batches", 5)}) {
    EXPECT_EQ(CleanRun(bug).result.verdict.verified_steps, steps) << bug;
  }
  const CleanRun evaluated("pipeline-eval-batches-leak-into-training");
  EXPECT_FALSE(evaluated.lookup(0, 0).grad || evaluated.lookup(0, 1).grad);
  EXPECT_TRUE(evaluated.lookup(0, 2).grad);
}

TEST(RightValue, of_resumed_runs) {
  for (const char* bug :
       {"ckpt-prefix-match-takes-sibling-keys", "ckpt-optimizer-keys-depend-on-sharding",
        "ckpt-optimizer-step-count-not-saved", "gather-passes-ids-through-float"}) {
    EXPECT_EQ(CleanRun(bug).result.verdict.digest,
              CleanRun(bug, "scenario.toml", {"checkpoint=false"}).result.verdict.digest)
        << bug;
  }
  EXPECT_EQ(CleanRun("gather-passes-ids-through-float").table().activity.hits, 1);
  const CleanRun moved("ckpt-mch-reshard-off-old-boundaries");
  EXPECT_THAT(moved.shards(&Tile::offsets, 0), ElementsAre(0, 50, 100, 150));
  EXPECT_GT(moved.table().activity.hits, 0);
}

TEST(RightValue, of_runs_that_must_equal_another) {
  for (const auto& [bug, change] :
       {std::pair("dense-kernel-with-table-wise", "tables.item.compute_kernel=fused"),
        std::pair("pipeline-batch-left-on-host", "pipeline=base"),
        std::pair("pipeline-lookup-not-ordered-after-input-dist", "pipeline=none"),
        std::pair("pipeline-frees-batch-another-module-needs", "pipeline=none")}) {
    EXPECT_EQ(CleanRun(bug).result.verdict.digest,
              CleanRun(bug, "scenario.toml", {change}).result.verdict.digest)
        << bug;
  }
}

}  // namespace
}  // namespace shardsim::sim
