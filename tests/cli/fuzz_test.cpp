#include <gmock/gmock.h>

#include "shardsim/scenario/format/format.h"
#include "tests/cli/shell.h"

namespace shardsim::test {
namespace {

Outcome hunt_into(const std::string& folder, std::vector<std::string> flags = {}) {
  flags.insert(flags.begin(),
               {"fuzz", "--inject", kUnevenBug, "--fail-fast", "--json", "--out", folder});
  return call(flags);
}

/// Each test as "name status", read back by an XML parser.
std::string tests_in(const ScratchFolder& folder, const std::string& file) {
  const Outcome outcome = run_in_shell(folder, R"(python3 -c '
import sys, xml.etree.ElementTree as xml
for test in xml.parse(sys.argv[1]).iter("testcase"):
    print(test.get("name"), *[child.tag for child in test] or ["passed"])' )" +
                                                   file);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

TEST(Fuzz, passes_without_leaving_a_folder_and_says_what_it_never_reached) {
  const ScratchFolder folder;
  const Outcome outcome =
      call({"fuzz", "--cases", "5", "--world", "2", "--out", folder.path("out")});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, testing::HasSubstr("PASS 5 cases"));
  EXPECT_THAT(outcome.out, testing::HasSubstr("never: one rank"));
  EXPECT_THAT(folder.names(), testing::IsEmpty());
}

TEST(Fuzz, a_case_shrunk_to_a_pool_of_empty_bags_passes_without_the_bug) {
  const ScratchFolder folder;
  const Outcome outcome =
      call({"fuzz", "--inject", "pool-device-move-result-discarded", "--fail-fast", "--jobs", "1",
            "--out", folder.path("out"), "--json"});
  EXPECT_EQ(call({"run", outcome.json()["failures"].at(0)["scenario"]}).status, 0);
}

TEST(Fuzz, writes_a_small_scenario_that_fails_with_the_bug_and_passes_without) {
  const ScratchFolder folder;
  const Outcome outcome = hunt_into(folder.path("it's\nnew"));
  ASSERT_EQ(outcome.status, 1) << outcome.err;
  const nlohmann::json failure = outcome.json()["failures"].at(0);
  EXPECT_EQ(failure["check"], "global-size-agreement");
  const std::string path = failure["scenario"];
  const std::string replay = failure["replay"];
  EXPECT_EQ(sim::load_scenario(path).world_size, 2);
  EXPECT_THAT(contents_of(path), testing::StartsWith("# global-size-agreement: table"));
  EXPECT_THAT(contents_of(path), testing::HasSubstr("# " + replay + "\n"));
  EXPECT_EQ(run_in_shell(folder, replay + " --json").json()["runs"][0]["findings"][0]["message"],
            failure["message"]);
  EXPECT_EQ(call({"run", path}).status, 0);
}

TEST(Fuzz, never_overwrites_a_file) {
  const ScratchFolder folder;
  const auto hunt = [&]() -> std::string {
    return hunt_into(folder.path(), {"--no-shrink"}).json()["failures"].at(0)["scenario"];
  };
  const std::string first = hunt();
  EXPECT_EQ(hunt(), first);
  std::ofstream(first) << "mine";
  EXPECT_NE(hunt(), first);
  EXPECT_EQ(contents_of(first), "mine");
}

TEST(Fuzz, finds_a_bug_around_a_model_whose_own_world_hides_it) {
  const ScratchFolder folder;
  const std::string model = folder.write("model.toml", R"(world_size = 1
    tables = [{ name = "ads", num_embeddings = 1001, embedding_dim = 4, managed_collision = {} }])");
  EXPECT_EQ(call({"run", model, "--inject", kUnevenBug}).status, 0);
  EXPECT_EQ(call({"fuzz", "--around", model, "--cases", "10", "--out", folder.path()}).status, 0);
  const Outcome outcome = hunt_into(folder.path(), {"--around", model});
  EXPECT_THAT(outcome.json()["failures"].at(0)["message"], testing::HasSubstr("\"ads\""));
}

TEST(Fuzz, refuses_bad_input_before_any_case) {
  const ScratchFolder folder;
  const std::string model = folder.write("model.toml", contents_of(kUnevenScenario));
  const std::string starved =
      folder.write("starved.toml", "data.path = 'absent.csv'\n" + contents_of(kUnevenScenario));
  for (std::vector<std::string> flags :
       std::vector<std::vector<std::string>>{{"--cases", "0"},
                                             {"--cases", "1", "--seconds", "1"},
                                             {"--jobs", "0"},
                                             {"--world", "3..1"},
                                             {"--inject", "nothing"},
                                             {"--around", "absent.toml"},
                                             {"--around", starved},
                                             {"--out", model + "/below"},
                                             {"--junit", folder.path("absent/junit.xml")},
                                             {"--around", model, "--junit", model}}) {
    flags.insert(flags.begin(), "fuzz");
    EXPECT_EQ(call(flags).status, 2) << testing::PrintToString(flags);
  }
}

TEST(Fuzz, leaves_no_worker_behind_when_it_is_interrupted_or_killed) {
  const ScratchFolder folder;
  const Outcome outcome = run_in_shell(folder, R"sh(
    set -m
    for signal in INT KILL; do
      shardsim fuzz --seconds 60 --jobs 2 --json >$signal.json & fuzz=$!
      until workers=($(cat /proc/$fuzz/task/$fuzz/children)); (( ${#workers[@]} == 2 )); do
        kill -0 $fuzz || exit 1
        sleep 0.01
      done
      [ $signal = INT ] && kill -INT -- -$fuzz || kill -KILL $fuzz
      wait $fuzz; echo $?
      for worker in ${workers[@]}; do
        timeout 20 sh -c "while grep -qs '^State:.[RSD]' /proc/$worker/status; do sleep 0.01; done" ||
          echo stray
      done
    done)sh");
  EXPECT_EQ(outcome.out, "130\n137\n") << outcome.err;
  const nlohmann::json report = nlohmann::json::parse(contents_of(folder.path("INT.json")));
  EXPECT_EQ(report["interrupted"], true);
  EXPECT_THAT(report["failures"], testing::IsEmpty());
}

TEST(Junit, of_a_run_has_each_check_and_is_well_formed_whatever_the_names) {
  const ScratchFolder folder;
  const std::string model = folder.write("<a&\xff\x01\">.toml", R"(
    [[tables]]
    name = "]]><&\"\u0001\uffff\n"
    num_embeddings = 11
    embedding_dim = 2
    sharding_type = "row_wise"
    managed_collision = {})");
  const std::string file = folder.path("run.xml");
  EXPECT_EQ(call({"run", model, "--inject", kUnevenBug, "--junit", file}).status, 1);
  const std::string tests = tests_in(folder, "run.xml");
  EXPECT_THAT(tests, testing::HasSubstr("preflight passed\nglobal-size-agreement failure\n"));
  EXPECT_THAT(tests, testing::HasSubstr("checkpoint-roundtrip skipped\n"));
  EXPECT_EQ(call({"run", model, "--require", "read-only", "--junit", file}).status, 1);
  EXPECT_THAT(tests_in(folder, "run.xml"), testing::EndsWith("requirements failure\n"));
}

TEST(Junit, of_fuzz_and_repro_has_each_check_and_each_bug) {
  const ScratchFolder folder;
  hunt_into(folder.path(), {"--no-shrink", "--junit", folder.path("fuzz.xml")});
  const std::string tests = tests_in(folder, "fuzz.xml");
  EXPECT_THAT(tests, testing::HasSubstr("global-size-agreement failure\n"));
  EXPECT_THAT(tests, testing::HasSubstr("crash passed\n"));
  EXPECT_EQ(call({"repro", kUnevenBug, "--junit", folder.path("repro.xml")}).status, 0);
  EXPECT_EQ(tests_in(folder, "repro.xml"), std::string(kUnevenBug) + " passed\n");
}

}  // namespace
}  // namespace shardsim::test
