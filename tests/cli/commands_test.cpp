#include <gmock/gmock.h>

#include "tests/cli/harness.h"
#include "tests/support/scratch_folder.h"
#include "tools/cli/scenario_flags.h"
#include "tools/cli/world_run.h"

namespace shardsim::test {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kSmallTable =
    "[[tables]]\nname = \"t\"\nnum_embeddings = 10\nembedding_dim = 4\n";

TEST(Run, the_uneven_table_passes_on_small_prime_and_large_worlds) {
  const Outcome outcome = run_uneven({"--world", "1..9,61,127,128", "--steps", "3", "--set",
                                      "batch_size=2", "--set", "tables.item.embedding_dim=2"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const json runs = outcome.json()["runs"];
  ASSERT_EQ(runs.size(), 12);
  EXPECT_EQ(runs.back()["world_size"], 128);
  EXPECT_EQ(runs.back()["activity"][0]["published_zch_sizes"], json(std::vector<int>(128, 3070)));
}

TEST(Run, two_ranks_lose_no_slot) {
  const Outcome outcome = run_uneven({});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.err, "");
  const json run = outcome.json()["runs"][0];
  EXPECT_EQ(run["tables"], json::parse(R"([{
    "name": "item", "sharding_type": "row_wise", "global_size": [4091, 64], "shards": [
      {"rank": 0, "offsets": [0, 0], "sizes": [2046, 64], "zch_size": 1535, "mch_size": 511},
      {"rank": 1, "offsets": [2046, 0], "sizes": [2045, 64], "zch_size": 1535, "mch_size": 510}]}])"));
  EXPECT_EQ(run["activity"][0]["published_zch_sizes"], json({3070, 3070}));
  EXPECT_EQ(run["backend"], "sim");
  EXPECT_EQ(run["checks"].size(), sim::kCheckNames.size());
  EXPECT_EQ(run["findings"], json::array());
}

TEST(Run, the_injected_bug_fires_only_where_sizes_do_not_divide) {
  const Outcome uneven = run_uneven({"--inject", kUnevenBug});
  EXPECT_EQ(uneven.status, 1);
  EXPECT_EQ(uneven.json()["ok"], false);
  const json finding = uneven.json()["runs"][0]["findings"][0];
  EXPECT_EQ(finding["check"], "global-size-agreement");
  EXPECT_THAT(finding["message"].get<std::string>(), AllOf(HasSubstr("3070"), HasSubstr("3068")));

  EXPECT_EQ(run_uneven({"--inject", kUnevenBug, "--set", "tables.item.num_embeddings=4096", "--set",
                        "tables.item.managed_collision.mch_size=1024"})
                .status,
            0);
}

TEST(Run, a_seed_gives_one_digest_under_100_schedules) {
  const auto run = [](std::vector<std::string> flags) {
    flags.insert(flags.end(), {"--world", "3", "--steps", "3", "--set", "batch_size=2", "--set",
                               "tables.item.embedding_dim=2"});
    return run_uneven(flags).json()["runs"][0];
  };
  const json many = run({"--schedules", "100"});
  EXPECT_EQ(many["ok"], true);
  EXPECT_EQ(many["schedules"], 100);
  EXPECT_GT(many["distinct_schedules"], 50);
  EXPECT_EQ(run({"--schedule-seed", "12345"})["digest"], many["digest"]);
  EXPECT_NE(run({"--seed", "2"})["digest"], many["digest"]);
}

TEST(Run, criteo_passes_and_names_the_simd_target) {
  const std::string path = "../shared/scenarios/criteo-mixed.toml";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " and its data are absent";
  const std::vector<std::string> words = {"run",     path, "--world", "1..8",
                                          "--steps", "3",  "--set",   "batch_size=4"};
  const Outcome outcome = call(words);
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, testing::ContainsRegex("SIMD [A-Z]+"));
  EXPECT_THAT(outcome.out, HasSubstr("PASS on 1..8 ranks"));
}

TEST(Run, comparing_nothing_is_unchecked_and_says_why) {
  const Outcome empty = run_uneven({"--set", "batch_size=0"});
  EXPECT_EQ(empty.status, 3);
  EXPECT_EQ(empty.json()["runs"][0]["unchecked"][0]["kind"], "nothing-compared");
  EXPECT_EQ(run_uneven({"--metadata-only"}).status, 0);
}

TEST(Run, a_required_check_must_compare_something) {
  EXPECT_EQ(run_uneven({"--require", "exact-cover,reference-update"}).status, 0);
  const Outcome skipped = run_uneven({"--metadata-only", "--require", "reference-update"});
  EXPECT_EQ(skipped.status, 1);
  EXPECT_THAT(skipped.json()["runs"][0]["unmet"].dump(), HasSubstr("reference-update is required"));
}

TEST(Run, records_what_the_ranks_saw) {
  const ScratchFolder folder;
  const std::string scenario = folder.write(
      "s.toml", std::string(kSmallTable) + "[[batches]]\nstep = 0\nrank = 1\nfeatures.t = [[7]]\n");
  ASSERT_EQ(call({"run", scenario, "--schedules", "2", "--record", folder.path("r.json")}).status,
            0);
  const json record = json::parse(contents_of(folder.path("r.json")));
  ASSERT_EQ(record["steps"].size(), 1);
  const json lookup = record["steps"][0]["ranks"][1]["lookups"][0];
  const json row = record["tables"][0]["rows"]["7"];
  EXPECT_EQ(lookup["ids"], json::parse("[[7]]"));
  EXPECT_EQ(lookup["output"][0], row["initial"]);
  // SGD at a rate of 1/2, on the mean over two ranks.
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(row["final"][i].get<double>(),
              row["initial"][i].get<double>() - lookup["grad"][0][i].get<double>() / 4);
  }
  EXPECT_THAT(call({"run", scenario, "--steps", "9"}).err, HasSubstr("literal batches"));
  EXPECT_EQ(call({"run", scenario, "--record", scenario}).status, 2);
  EXPECT_THAT(contents_of(scenario), HasSubstr("[[batches]]"));
}

TEST(Run, a_wrong_scenario_names_file_line_cause_and_remedy) {
  struct Case {
    std::string text;
    int line;
    std::string cause;
  };
  const std::string table = kSmallTable;
  const ScratchFolder folder;
  for (const Case& wrong : std::vector<Case>{
           {table + "poolng = \"sum\"\n", 5, "poolng"},
           {"steps = \"many\"\n" + table, 1, "steps"},
           {"[[tables]]\nname = \"t\"\nnum_embeddings = -5\nembedding_dim = 4\n", 3, "-5"},
           {table + "sharding_type = \"table_wise\"\nranks = [9]\n", 6, "9"},
           {"[data]\npath = \"absent.csv\"\n" + table, 2, "absent.csv"}}) {
    SCOPED_TRACE(wrong.text);
    const std::string path = folder.write("wrong.toml", wrong.text);
    const Outcome outcome = call({"run", path, "--json"});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(path + ":" + std::to_string(wrong.line) + ": "));
    const json error = outcome.json()["error"];
    EXPECT_EQ(error["line"], wrong.line);
    EXPECT_THAT(error["cause"].dump(), HasSubstr(wrong.cause));
    EXPECT_TRUE(error["remedy"].is_string());
  }
}

TEST(Run, every_world_is_preflighted_before_any_runs) {
  // Running the first world would meet the bad line.
  const ScratchFolder folder;
  folder.write("d.csv", "t\n1,2,3\n");
  const std::string scenario =
      folder.write("s.toml", "data.path = \"d.csv\"\n" + std::string(kSmallTable) +
                                 "sharding_type = \"table_wise\"\nranks = [1]\n");
  const Outcome outcome = call({"run", scenario, "--world", "2,1"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("with --world 1"));
}

TEST(CommandLine, a_mistake_is_named_and_gives_one_document) {
  const std::string s = kUnevenScenario;
  const std::vector<std::tuple<std::vector<std::string>, int, std::string>> cases = {
      {{}, 2, "no command"},
      {{"rnu"}, 2, "Did you mean \"run\"?"},
      {{"run"}, 2, "SCENARIO"},
      {{"run", "absent.toml"}, 2, "absent.toml"},
      {{"run", s, "extra"}, 2, "unexpected argument \"extra\""},
      {{"run", s, "--wrold", "2"}, 2, "Did you mean \"--world\"?"},
      {{"run", s, "--world", "0"}, 2, "cannot be \"0\""},
      {{"run", s, "--world", "8..1"}, 2, "Write 1..8."},
      {{"run", s, "--world", "1..99999999999"}, 2, "from 1 to"},
      {{"run", s, "--world", "2,"}, 2, "cannot be \"\""},
      {{"run", s, "--seed", "-1"}, 2, "--seed"},
      {{"run", s, "--schedules", "0"}, 2, "--schedules"},
      {{"run", s, "--schedules", "2", "--schedule-seed", "1"}, 2, "excludes"},
      {{"run", s, "--require", "exact-covr"}, 2, "exact-cover"},
      {{"run", s, "--inject", "mch-global-size-from-locl"}, 2, kUnevenBug},
      {{"run", s, "--world", "1,2", "--record", "no/r.json"}, 2, "single world"},
      {{"run", s, "--record", "no/such/r.json"}, 2, "no/such/r.json"},
      {{"run", s, "--backend", "gloo"}, 2, "unknown backend"},
      {{"run", s, "--backend", "nccl"}, 3, "nccl"},
      {{"run", s, "--device", "gpu"}, 2, "unknown device"},
      {{"plan", s, "--world", "1..2"}, 2, "single world"},
      {{"repro"}, 2, "--list"},
      {{"repro", "--all", kUnevenBug}, 2, "excludes"},
      {{"repro", "../scenarios"}, 2, "unknown bug"}};
  for (auto [words, status, message] : cases) {
    SCOPED_TRACE(testing::PrintToString(words));
    const Outcome plain = call(words);
    EXPECT_EQ(plain.status, status);
    EXPECT_THAT(plain.err, HasSubstr(message));
    EXPECT_EQ(plain.out, "");
    words.emplace_back("--json");
    EXPECT_EQ(call(words).json()["ok"], false);
  }
}

TEST(CommandLine, world_sizes_mix_and_keep_their_order) {
  EXPECT_THAT(cli::parse_world_sizes("16,2..4,3,7..7"), ElementsAre(16, 2, 3, 4, 7));
}

TEST(CommandLine, odd_names_stay_text) {
  const ScratchFolder folder;
  const std::string path =
      folder.write("\xff\033[2J.toml",
                   "[[tables]]\nname = \"a\\u001b[2J\"\nnum_embeddings = 9\nembedding_dim = 2\n");
  for (const char* command : {"run", "plan"}) {
    const Outcome outcome = call({command, path});
    EXPECT_THAT(outcome.out + outcome.err,
                AllOf(HasSubstr("\\xff\\x1b[2J.toml"), Not(HasSubstr("\033"))));
    EXPECT_THAT(call({command, path, "--json"}).json().dump(), HasSubstr("\uFFFD\\u001b[2J.toml"));
  }
}

TEST(CommandLine, lost_output_is_an_error) {
  std::ostream closed(nullptr);
  std::ostringstream err;
  cli::Console console{closed, err};
  EXPECT_EQ(cli::run_program({"--version"}, console), cli::ExitStatus::Lacking);
  EXPECT_THAT(err.str(), HasSubstr("standard output"));
}

sim::RunResult passing_result(std::uint64_t seed) {
  sim::RunResult result{.schedule_seed = seed, .schedule_fingerprint = seed % 3, .ok = true};
  for (const std::string_view name : sim::kCheckNames) {
    result.verdict.checks.push_back(
        {.name = std::string(name), .status = sim::CheckStatus::Pass, .compared = 1});
  }
  return result;
}

TEST(Schedules, stop_at_the_first_that_fails) {
  const auto run = [](std::uint64_t seed) {
    sim::RunResult result = passing_result(seed);
    result.ok = seed < 7;
    if (!result.ok) result.verdict.findings.push_back({.check = "happens-before"});
    return result;
  };
  const sim::WorldReport report = cli::run_world(run, {.schedule_count = 20}, {});
  EXPECT_EQ(report.judgement(), sim::Judgement::Fail);
  EXPECT_EQ(report.schedule_count, 8);
  EXPECT_EQ(report.interleaving_count, 3);
  EXPECT_THAT(report.replay, ElementsAre("--schedule-seed", "7"));
}

TEST(Schedules, that_disagree_are_a_finding) {
  const auto run = [](std::uint64_t seed) {
    sim::RunResult result = passing_result(seed);
    result.verdict.digest = seed == 4 ? 0xB : 0xA;
    return result;
  };
  const sim::WorldReport report = cli::run_world(run, {.schedule_count = 20}, {});
  EXPECT_EQ(report.judgement(), sim::Judgement::Fail);
  ASSERT_EQ(report.result.verdict.findings.size(), 1);
  EXPECT_THAT(report.result.verdict.findings[0].message,
              HasSubstr("seed 4 gives 000000000000000b"));
  EXPECT_EQ(report.result.verdict.result_of(sim::checks::Check::HappensBefore).status,
            sim::CheckStatus::Fail);
  EXPECT_THAT(report.replay, ElementsAre("--schedules", "5"));
}

// Adds a world of each size, of which those from `first_failing` on fail one check.
std::vector<std::int32_t> sizes_that_keep_captures(std::int32_t last, std::int32_t first_failing) {
  sim::RunReport report{.usual_world_size = 3};
  for (std::int32_t size = 1; size <= last; ++size) {
    sim::RunResult result = passing_result(0);
    result.world_size = size;
    result.captured.remark = "captured";
    if (size >= first_failing) result.verdict.findings.push_back({.check = "happens-before"});
    report.worlds.push_back({.result = result});
    cli::drop_unshown_captures(report);
  }
  std::vector<std::int32_t> sizes;
  for (const sim::WorldReport& world : report.worlds) {
    if (!world.result.captured.remark.empty()) sizes.push_back(world.result.world_size);
  }
  return sizes;
}

TEST(Sweep, keeps_only_the_captures_that_the_page_shows) {
  EXPECT_THAT(sizes_that_keep_captures(2, 99), ElementsAre(2));
  EXPECT_THAT(sizes_that_keep_captures(9, 99), ElementsAre(3));
  EXPECT_THAT(sizes_that_keep_captures(9, 5), ElementsAre(5));
}

TEST(Run, warnings_fail_only_on_request) {
  const ScratchFolder folder;
  const std::vector<std::string> runs_out = {"run", folder.write("s.toml", kSmallTable), "--data",
                                             folder.write("d.csv", "t\n1\n2\n3\n")};
  const Outcome lenient = call(runs_out);
  EXPECT_EQ(lenient.status, 0) << lenient.err;
  EXPECT_THAT(lenient.out, HasSubstr("Warnings"));
  std::vector<std::string> strict = runs_out;
  strict.emplace_back("--warnings-as-errors");
  EXPECT_EQ(call(strict).status, 1);
}

TEST(Plan, has_the_tables_of_a_run) {
  for (const std::vector<std::string>& flags :
       std::vector<std::vector<std::string>>{{kUnevenScenario, "--world", "7"},
                                             {"fixtures/scenarios/dlrm-v2.toml", "--world", "16"},
                                             {"fixtures/scenarios/dlrm-v2.toml", "--world", "16",
                                              "--set", "replication.sharding_group_size=8"}}) {
    const auto document = [&](std::vector<std::string> words) {
      words.insert(words.end(), flags.begin(), flags.end());
      const Outcome outcome = call(words);
      EXPECT_EQ(outcome.status, 0) << outcome.err;
      return outcome.json();
    };
    const json plan = document({"plan", "--json"});
    json run = document({"run", "--json", "--metadata-only"})["runs"][0];
    EXPECT_EQ(plan.at("world_size"), run["world_size"]);
    EXPECT_EQ(plan.at("tables"), run["tables"]);
    EXPECT_EQ(plan.at("estimate").at("ranks").size(), run["world_size"]);
  }
}

TEST(Plan, shows_the_device_of_each_shard_of_a_pool) {
  const std::string pools = "fixtures/scenarios/pools.toml";
  EXPECT_THAT(call({"plan", pools}).out, testing::ContainsRegex("profiles +row_wise +3 +cpu:1 +0"));
  EXPECT_EQ(call({"plan", pools, "--json"}).json()["pools"][0]["shards"][2],
            nlohmann::json({{"offset", 4}, {"size", 1}, {"device", "cpu:0"}}));
  EXPECT_EQ(call({"run", pools, "--set", "pipeline=prefetch"}).status, 0);
}

TEST(Run, a_least_block_width_is_no_obstacle_to_a_type_without_blocks) {
  EXPECT_EQ(run_uneven({"--set", "tables.item.min_partition=32"}).json()["runs"][0]["digest"],
            run_uneven({}).json()["runs"][0]["digest"]);
}

TEST(Run, only_empty_bags_are_warned_of) {
  EXPECT_THAT(run_uneven({"--set", "data.bag_length=0"}).out, testing::HasSubstr("no-ids"));
}

TEST(Run, a_lack_of_memory_has_its_remedy_apart) {
  const Outcome outcome = run_uneven(
      {"--set", "tables.item.num_embeddings=5000000000000", "--set", "tables.item.storage=flat"});
  EXPECT_EQ(outcome.status, 3);
  EXPECT_THAT(outcome.json()["error"]["remedy"].get<std::string>(), testing::HasSubstr("sparse"));
}

TEST(Plan, marks_what_the_planner_chose) {
  const ScratchFolder folder;
  const Outcome outcome = call({"plan", folder.write("s.toml", kSmallTable)});
  EXPECT_THAT(outcome.out, testing::ContainsRegex("\n  t +[a-z_]+\\* +fused "));
  EXPECT_THAT(call({"plan", kUnevenScenario}).out, Not(HasSubstr("row_wise*")));
}

}  // namespace
}  // namespace shardsim::test
