#include <gmock/gmock.h>

#include "tests/cli/shell.h"

namespace shardsim::test {
namespace {

TEST(Executable, finds_its_fixtures_from_any_folder_and_paints_no_file) {
  const Outcome outcome = run_in_shell({}, "shardsim repro mch-global-size-from-local");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, testing::HasSubstr("PASS"));
  EXPECT_THAT(outcome.out, testing::Not(testing::HasSubstr("\033")));
  EXPECT_EQ(outcome.err, "");
}

TEST(Executable, keeps_an_error_apart_from_its_document) {
  const Outcome outcome = run_in_shell({}, "shardsim run absent.toml --json");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(outcome.json()["error"]["file"], "absent.toml");
  EXPECT_THAT(outcome.err, testing::StartsWith("error: absent.toml: "));
}

TEST(Executable, a_pipe_serves_one_run_and_is_refused_for_more) {
  const ScratchFolder folder;
  folder.write("s.toml", contents_of(kUnevenScenario));
  const std::string run = R"(shardsim run s.toml --data <(echo item; seq 99) )";
  EXPECT_EQ(run_in_shell(folder, run).status, 0);
  for (const char* flags : {"--world 1,2", "--schedules 2", "--backend mpi"}) {
    const Outcome outcome = run_in_shell(folder, run + flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.err, testing::HasSubstr("pipe"));
  }
}

TEST(Executable, a_shell_reads_quoted_words_back) {
  const std::vector<std::string> words = {"%s|", "a b", "", "it's $HOME*", "\xff\n'\\x41", "é~"};
  EXPECT_EQ(run_in_shell({}, shardsim::shell_command("printf", words)).out,
            "a b||it's $HOME*|\xff\n'\\x41|é~|");
}

TEST(Executable, a_replay_command_gives_the_same_run) {
  const ScratchFolder folder;
  const std::string scenario = folder.write("it's a\n$cenario.toml", contents_of(kUnevenScenario));
  const std::string data = folder.write("my data.csv", "item\n1\n2\n3\n4\n5\n6\n7\n8\n9\n");
  const Outcome sweep = call({"run", scenario, "--json", "--world", "1,3", "--seed", "9", "--steps",
                              "2", "--data", data, "--set", "tables.*.num_embeddings=4093", "--set",
                              "batch_size=[1, 2]", "--schedule-seed", "5", "--inject", kUnevenBug});
  ASSERT_EQ(sweep.status, 1) << sweep.err;
  const nlohmann::json runs = sweep.json()["runs"];
  EXPECT_EQ(runs[1]["findings"].at(0)["replay"], runs[1]["replay"]);
  // The run on one rank passes, so its digest shows that the data and the steps came along.
  for (const nlohmann::json& run : runs) {
    const Outcome again = run_in_shell(folder, run["replay"].get<std::string>() + " --json");
    EXPECT_EQ(again.status, run["world_size"] == 1 ? 0 : 1) << again.err;
    EXPECT_EQ(again.json()["runs"], nlohmann::json::array({run}));
  }
}

}  // namespace
}  // namespace shardsim::test
