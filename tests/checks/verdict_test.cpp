#include <gmock/gmock.h>

#include "shardsim/core/random.h"
#include "shardsim/verify/run.h"
#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

using Bags = std::vector<std::vector<std::int64_t>>;

constexpr const char* kOneTable = R"(
steps = 4
batch_size = 8
tables = [{ name = "t", num_embeddings = 1000, embedding_dim = 8, sharding_type = "row_wise" }]
)";

Verdict verdict_of(const std::vector<std::string>& overrides, const RunOptions& options = {}) {
  Verdict verdict = run_scenario(parse_scenario(kOneTable, "", overrides), options).verdict;
  EXPECT_EQ(findings_of(verdict), "");
  return verdict;
}

std::string summary_of(const Verdict& verdict) {
  std::string text = findings_of(verdict) + std::to_string(verdict.digest);
  for (const CheckResult& check : verdict.checks) text += " " + std::to_string(check.compared);
  return text;
}

std::string warnings_of(const Verdict& verdict) {
  std::string text;
  for (const Warning& warning : verdict.warnings) text += warning.kind + ": " + warning.message;
  return text;
}

TEST(Verdict, does_not_depend_on_the_order_of_arrival) {
  for (const bool corrupt : {false, true}) {
    Tape tape(kOneTable,
              {"world_size=4", "pipeline=semi_sync", "replication.sharding_group_size=2"});
    if (corrupt) {
      for (const Rank rank : {1, 3}) ++tape.report<OutputProduced>(rank, 2).outputs[0].values[0];
    }
    const Verdict first = tape.judge();
    ASSERT_EQ(first.findings.empty(), !corrupt);
    for (int seed = 0; seed < 5; ++seed) {
      for (std::int64_t i = 1; i < count_of(tape.entries); ++i) {
        std::swap(tape.entries[i], tape.entries[Random(seed).at(i).below(i + 1)]);
      }
      EXPECT_EQ(summary_of(tape.judge()), summary_of(first));
    }
  }
}

TEST(Verdict, exact_arithmetic_is_compared_bit_for_bit) {
  const Verdict verdict = verdict_of({"world_size=3", "tables.t.weighted=true"});
  EXPECT_EQ(result_in(verdict, "reference-forward").exact, 4 * 3 * 8 * 8);
  const CheckResult update = result_in(verdict, "reference-update");
  EXPECT_GT(update.compared, 0);
  EXPECT_EQ(update.exact, update.compared);
}

TEST(Verdict, float_arithmetic_is_bounded_and_seldom_inconclusive) {
  const Verdict verdict = verdict_of({"arithmetic=float", "optimizer.type=adam"});
  for (const char* name : {"reference-forward", "reference-update"}) {
    const CheckResult check = result_in(verdict, name);
    EXPECT_EQ(check.exact + check.bounded + check.inconclusive, check.compared);
    EXPECT_GT(check.bounded, 100 * check.inconclusive);
  }
}

TEST(Verdict, an_update_too_small_to_see_is_inconclusive) {
  const Verdict verdict = verdict_of({"arithmetic=float", "optimizer.learning_rate=1e-12"});
  const CheckResult update = result_in(verdict, "reference-update");
  EXPECT_GT(update.inconclusive, 100 * update.bounded);
  EXPECT_EQ(update.status, CheckStatus::Skipped);
}

TEST(Verdict, comparing_nothing_is_skipped_with_a_reason) {
  const Verdict verdict = verdict_of({"data.bag_length=0"});
  for (const char* name :
       {"id-routing", "replica-agreement", "eviction-reset", "read-only", "checkpoint-roundtrip"}) {
    EXPECT_EQ(result_in(verdict, name).status, CheckStatus::Skipped) << name;
    EXPECT_NE(result_in(verdict, name).reason, "") << name;
  }
  EXPECT_EQ(result_in(verdict_of({"pipeline=eval"}), "reference-update").reason,
            "no update was large enough to tell from none");
  const Verdict metadata = verdict_of({}, {.metadata_only = true});
  EXPECT_EQ(result_in(metadata, "exact-cover").status, CheckStatus::Pass);
  EXPECT_THAT(result_in(metadata, "reference-forward").reason, testing::HasSubstr("metadata"));
}

TEST(Digest, follows_the_values_and_not_the_plan_or_the_schedule) {
  const std::uint64_t digest = verdict_of({}).digest;
  EXPECT_EQ(verdict_of({}, {.schedule_seed = 5}).digest, digest);
  EXPECT_EQ(verdict_of({"world_size=4", "batch_size=4"}).digest, digest);
  EXPECT_EQ(verdict_of({"tables.t.sharding_type=column_wise", "tables.t.min_partition=4"}).digest,
            digest);
  EXPECT_NE(verdict_of({"seed=2"}).digest, digest);
  EXPECT_NE(verdict_of({"steps=1", "optimizer.learning_rate=0.25"}).digest,
            verdict_of({"steps=1"}).digest);
}

TEST(Record, holds_a_run_that_can_be_worked_by_hand) {
  constexpr const char* kText = R"(
world_size = 1
[[tables]]
name = "t"
num_embeddings = 4
embedding_dim = 1
sharding_type = "row_wise"
managed_collision = { kind = "mch", eviction_interval = 1 }
[[batches]]
step = 0
rank = 0
features = { t = [[7, 7], [5]] }
[[batches]]
step = 1
rank = 0
features = { t = [[9, 3, 5]] }
[[batches]]
step = 2
rank = 0
features = { t = [[8, 8, 8]] }
)";
  Record record;
  const Verdict verdict = run_scenario(parse_scenario(kText), {.record = &record}).verdict;
  ASSERT_EQ(record.steps.size(), 3U);
  const RecordedLookup& first = record.steps[0].ranks.at(0).at(0);
  EXPECT_EQ(first.ids, (Bags{{7, 7}, {5}}));
  EXPECT_EQ(first.remapped, (Bags{{1, 1}, {2}}));
  EXPECT_EQ(record.steps[1].ranks[0][0].remapped, (Bags{{3, 0, 2}}));
  EXPECT_FALSE(first.weights);
  const RecordedRow& row = record.tables.at(0).rows.at(1);
  EXPECT_EQ(first.output.values[0], 2 * row.initial.at(0));
  EXPECT_EQ(row.final.at(0), row.initial[0] - 0.5F * 2 * first.grad->values[0]);

  const TableActivity& activity = verdict.tables.at(0).activity;
  EXPECT_EQ(activity.ids, 9);
  EXPECT_EQ(activity.hits, 1);
  EXPECT_EQ(activity.misses, 1);
  EXPECT_EQ(activity.evictions, 1);
  EXPECT_EQ(activity.trained_evictions, 1);
}

TEST(Warnings, name_what_was_probably_not_meant) {
  const auto expect_warning = [](const std::vector<std::string>& overrides, const char* pattern) {
    EXPECT_THAT(warnings_of(verdict_of(overrides)), testing::ContainsRegex(pattern));
  };
  expect_warning({"data.id_range=400"}, "skewed-routing.*rank 0 gets 100%.* 50% of the rows");
  expect_warning({"tables.t.managed_collision={ input_hash_size = 1000000 }", "data.id_range=400"},
                 "skewed-routing.*input_hash_size");
  expect_warning({"tables.t.managed_collision={ mch_size = 996 }"}, "collision-misses.*9.% of");
  expect_warning({"tables.t.managed_collision={ eviction_interval = 9 }"},
                 "before training step 9");
  expect_warning({"tables.t.bounds_check=replace", "data.id_range=1100"}, "replaced-ids");
}

TEST(Warnings, spare_what_cannot_be_helped) {
  EXPECT_EQ(warnings_of(verdict_of({"tables.t.num_embeddings=1"})), "");
  EXPECT_EQ(warnings_of(verdict_of({"tables.t.row_sizes=[950, 50]"})), "");
  const Scenario uneven =
      load_scenario("fixtures/scenarios/mch-light.toml", {"tables.item.embedding_dim=1"});
  for (const std::int32_t world_size : {1, 2, 3, 8, 32}) {
    EXPECT_EQ(warnings_of(run_scenario(with_world(uneven, world_size)).verdict), "") << world_size;
  }
}

}  // namespace
}  // namespace shardsim::sim
