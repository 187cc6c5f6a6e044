#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/cli/harness.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {
namespace {

constexpr const char* kTinyModel = "fixtures/checkpoints/format-1.toml";
constexpr const char* kTinyCheckpoint = "fixtures/checkpoints/format-1";

TEST(Reshard, offline_gives_what_loading_under_the_new_plan_does) {
  for (const char* world : {"1", "3"}) {
    const ScratchFolder folder;
    const Outcome dry = call(
        {"reshard", kTinyCheckpoint, "--to", kTinyModel, "--world", world, "--dry-run", "--json"});
    const Outcome wet = call({"reshard", kTinyCheckpoint, "--to", kTinyModel, "--world", world,
                              "--out", folder.path("new"), "--json"});
    EXPECT_EQ(dry.json()["tables"], wet.json()["tables"]);
    EXPECT_GT(dry.json()["tables"][0]["moved_residents"], 0);
    const auto digest_after = [&](const std::string& checkpoint) {
      const Outcome run = call({"run", kTinyModel, "--world", world, "--load", checkpoint, "--json",
                                "--set", "optimizer.learning_rate=0.25"});
      EXPECT_EQ(run.status, 0) << run.out;
      return run.json()["runs"][0]["digest"];
    };
    // One rank merges the column blocks of row-wise state, which a load under the scenario keeps.
    EXPECT_EQ(digest_after(folder.path("new")) == digest_after(kTinyCheckpoint), world[0] == '3');
    EXPECT_EQ(wet.json()["files"].size() == 1, world[0] == '1');
  }
}

TEST(Load, another_model_is_refused_with_what_differs) {
  for (const char* key : {"tables.item.embedding_dim=4", "optimizer.type=sgd", "seed=9"}) {
    const Outcome run = call({"run", kTinyModel, "--load", kTinyCheckpoint, "--set", key});
    EXPECT_EQ(run.status, 2);
    EXPECT_THAT(run.err, testing::HasSubstr("in the checkpoint, but"));
  }
}

TEST(Load, the_record_starts_from_the_saved_rows) {
  const ScratchFolder folder;
  const std::string saved = folder.path("saved");
  EXPECT_EQ(call({"run", kTinyModel, "--save", saved, "--world", "2,3"}).status, 2);
  ASSERT_EQ(call({"run", kTinyModel, "--save", saved, "--record", folder.path("a")}).status, 0);
  ASSERT_EQ(call({"run", kTinyModel, "--load", saved, "--record", folder.path("b")}).status, 0);
  const auto before = nlohmann::json::parse(contents_of(folder.path("a")))["tables"][1]["rows"];
  const auto after = nlohmann::json::parse(contents_of(folder.path("b")))["tables"][1]["rows"];
  ASSERT_FALSE(before.empty());
  for (const auto& row : before.items())
    EXPECT_EQ(after.at(row.key())["initial"], row.value()["final"]);
}

}  // namespace
}  // namespace shardsim::test
