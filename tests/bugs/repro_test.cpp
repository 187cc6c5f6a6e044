#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "shardsim/bugs/substitutes.h"
#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "tests/cli/harness.h"
#include "tests/support/scratch_folder.h"
#include "tools/repro/known_bugs.h"

namespace shardsim::test {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::HasSubstr;

constexpr const char* kFixtures = "fixtures/bugs";

TEST(Repro, every_bug_is_caught_and_clean_without_its_fault) {
  const Outcome outcome = call({"repro", "--all", "--json"});
  EXPECT_EQ(outcome.status, 0) << call({"repro", "--all"}).out;
  const json bugs = outcome.json()["bugs"];
  std::vector<std::string> injectable;
  for (const json& bug : bugs) {
    SCOPED_TRACE(bug["id"].get<std::string>());
    if (bug["form"] == "program") continue;  // They need torch, and tests/peers runs them.
    EXPECT_EQ(!bug["caught_by"].empty(), bug["form"] == "substitute" || bug["form"] == "analyzer" ||
                                             bug["form"] == "scenario");
    EXPECT_EQ(bug["clean_without_fault"], true);
    if (bug["injectable"] != true) continue;
    EXPECT_EQ(bug["near_miss_passes"], true);
    injectable.push_back(bug["id"]);
  }
  EXPECT_EQ(injectable, sim::injectable_bugs());
  EXPECT_EQ(call({"repro", "--list", "--json"}).json()["bugs"].size(), bugs.size());
}

TEST(Repro, every_bug_is_caught_on_a_gpu_too) {
  const Outcome outcome = call({"repro", "--all", "--device", "cuda-emu"});
  EXPECT_EQ(outcome.status, 0) << outcome.out;
}

TEST(Repro, every_fault_is_caught_under_other_schedules) {
  for (const sim::KnownBug& bug : cli::load_known_bugs(kFixtures)) {
    if (bug.form != sim::BugForm::Substitute) continue;
    for (const char* seed : {"1", "2", "3"}) {
      const Outcome outcome =
          call({"run", bug.faulty_scenario, "--inject", bug.id, "--schedule-seed", seed, "--json"});
      EXPECT_EQ(outcome.status, 1) << bug.id;
      EXPECT_THAT(outcome.json()["runs"][0]["findings"].dump(),
                  HasSubstr(R"("check":")" + bug.expected_check))
          << bug.id << " under schedule " << seed;
    }
  }
}

TEST(Repro, tells_the_story_of_every_form) {
  EXPECT_THAT(call({"repro", kUnevenBug}).out,
              ContainsRegex("issues/1591.*What went wrong.*With the fault.*3068.*"
                            "Where it hides.*clean.*Without it.*clean.*PASS 1 of 1"));
  EXPECT_THAT(call({"repro", "fp-bag-longer-than-max-length"}).out,
              ContainsRegex("preflight.*11 ids.*Without it.*mended.toml.*PASS 1 of 1"));
  EXPECT_THAT(call({"repro", "cw-shard-allocated-at-full-width"}).out,
              ContainsRegex("not run.*ci/mutate.*Without it.*PASS 1 bug run only without"));
  EXPECT_THAT(call({"repro", "dense-kernel-with-table-wise"}).out,
              ContainsRegex("In shardsim.*Nothing goes wrong.*PASS 1 bug run only without"));
  EXPECT_THAT(call({"repro", "--all"}).out, ContainsRegex("library +patch +[0-9]+ +-.*PASS"));
}

TEST(Repro, inject_says_what_to_do_with_a_bug_that_has_no_substitute) {
  const std::map<std::string, std::string> advice = {
      {"cw-shard-allocated-at-full-width", "ci/mutate --patches"},
      {"fp-bag-longer-than-max-length", "scenario.toml without --inject"},
      {"dense-kernel-with-table-wise", "shardsim repro dense-kernel-with-table-wise"}};
  for (const auto& [id, remedy] : advice) {
    const Outcome outcome = call({"run", kUnevenScenario, "--inject", id});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(remedy));
  }
}

constexpr const char* kStory =
    "format = 1\nsource = 's'\ntitle = 't'\nmistake = 'm'\nright = 'r'\n";

TEST(BugFixture, a_usage_bug_needs_its_message_and_a_clean_mended_scenario) {
  const ScratchFolder folder;
  const std::string on_rank =
      "[[tables]]\nname = 't'\nnum_embeddings = 9\nembedding_dim = 2\n"
      "sharding_type = 'table_wise'\nranks = ";
  const auto reproduces = [&](const std::string& word, const std::string& mended_ranks) {
    folder.write("b/bug.toml", std::string(kStory) +
                                   "kind = 'usage'\nfinding = { check = 'preflight', words = ['" +
                                   word + "'] }\n");
    folder.write("b/scenario.toml", on_rank + "[77]");
    folder.write("b/mended.toml", on_rank + mended_ranks);
    return cli::reproduce(cli::load_known_bugs(folder.path()).at(0)).ok();
  };
  EXPECT_TRUE(reproduces("77", "[1]"));
  EXPECT_FALSE(reproduces("another message", "[1]"));
  EXPECT_FALSE(reproduces("77", "[2]"));
}

TEST(BugFixture, a_near_miss_must_pass_with_the_fault) {
  const std::vector<sim::KnownBug> bugs = cli::load_known_bugs(kFixtures);
  sim::KnownBug bug = *std::ranges::find(bugs, std::string(kUnevenBug), &sim::KnownBug::id);
  EXPECT_TRUE(cli::reproduce(bug).ok());
  bug.near_miss->overrides = {"seed=2"};
  EXPECT_FALSE(cli::reproduce(bug).ok());
}

TEST(BugFixture, a_faulty_description_is_refused) {
  const std::map<std::string, std::string> errors = {
      {"kind = 'usage'", "bug.toml: \"finding.check\""},
      {"kind = 'library'", "nothing repeats this library bug"},
      {"kind = 'usage'\nnear_mis = 1", "near_miss"}};
  for (const auto& [rest, message] : errors) {
    const ScratchFolder folder;
    folder.write("b/bug.toml", kStory + rest);
    EXPECT_THAT([&] { return cli::load_known_bugs(folder.path()); },
                testing::ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

TEST(BugFixture, the_few_patches_still_apply) {
  std::int64_t count = 0;
  for (const sim::KnownBug& bug : cli::load_known_bugs(kFixtures)) {
    if (bug.form != sim::BugForm::Patch) continue;
    ++count;
    const std::vector<std::string> words = {"apply", "--check",
                                            std::string(kFixtures) + "/" + bug.id + "/fault.patch"};
    EXPECT_EQ(std::system(shardsim::shell_command("git", words).c_str()), 0) << bug.id;
  }
  EXPECT_THAT(count, testing::AllOf(testing::Ge(1), testing::Le(8)));
}

TEST(BugFixture, each_entry_of_the_corpus_has_one_with_its_source_and_kind) {
  std::ifstream corpus("../shared/bugs/corpus.jsonl");
  if (!corpus) GTEST_SKIP() << "../shared/bugs/corpus.jsonl is absent";
  const std::vector<sim::KnownBug> bugs = cli::load_known_bugs(kFixtures);
  for (std::string line; std::getline(corpus, line);) {
    const json entry = json::parse(line);
    const auto bug = std::ranges::find(bugs, entry["id"].get<std::string>(), &sim::KnownBug::id);
    ASSERT_NE(bug, bugs.end()) << entry["id"];
    EXPECT_EQ(bug->source, entry["source"].get<std::string>());
    EXPECT_EQ(sim::name_of_kind(bug->kind), entry["kind"].get<std::string>());
  }
}

}  // namespace
}  // namespace shardsim::test
