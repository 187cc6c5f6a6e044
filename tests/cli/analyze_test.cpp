#include <gmock/gmock.h>

#include "tests/analyzer/analyzer_support.h"
#include "tests/cli/shell.h"
#include "tools/analyze/analysis_bugs.h"
#include "tools/repro/known_bugs.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;
using AnalyzeWords = std::vector<std::string>;

// Users 3, 7 and 9, in time order. Movie 10 is half of the ratings, and movie 20 a quarter.
constexpr const char* kEightRatings =
    "userId,movieId,rating,timestamp\n7,10,4,1\n3,10,3,2\n7,20,5,3\n9,10,1,4\n"
    "7,30,2,5\n3,20,4,6\n7,10,4,7\n3,40,4,8\n";
constexpr const char* kAllMetrics = "seqlen,id_rarity,id_frequency";

Outcome analyze(const std::string& file, const std::string& metrics, const std::string& out,
                AnalyzeWords flags = {}) {
  flags.insert(flags.begin(), {"analyze", file, "--metric", metrics, "--out", out});
  return call(flags);
}

void analyze_by_workers(const std::string& file, const std::string& metrics, const std::string& out,
                        int count) {
  for (int id = count - 1; id >= 0; --id) {
    const Outcome worker = analyze(
        file, metrics, out,
        {"--num-workers", std::to_string(count), "--worker-id", std::to_string(id), "--json"});
    EXPECT_EQ(worker.json()["worker"]["worker_id"], id) << worker.err;
  }
  const Outcome merge = analyze(file, metrics, out, {"--merge"});
  EXPECT_EQ(merge.status, 0) << merge.err;
}

TEST(Analyze, movielens_gives_the_files_of_deepspeed) {
  const std::string ratings = "../shared/data/movielens-latest-small-ratings.csv";
  const std::string golden = kGoldenAnalyses;
  if (!std::filesystem::exists(ratings) || !std::filesystem::exists(golden)) {
    GTEST_SKIP() << ratings << " or " << golden << " is absent";
  }
  const ScratchFolder folder;
  const auto expected = results_in(golden + "distributed");
  ASSERT_EQ(expected.size(), 8);
  for (const std::string world : {"1", "2", "3", "7"}) {
    EXPECT_EQ(analyze(ratings, "seqlen", folder.path(world), {"--world", world}).status, 0);
    EXPECT_TRUE(results_in(folder.path(world + "/seqlen")) == expected) << world;
  }
  analyze_by_workers(ratings, "seqlen", folder.path("w"), 3);
  EXPECT_TRUE(results_in(folder.path("w/seqlen")) == expected);
  for (const char* extension : {".bin", ".idx"}) {
    EXPECT_TRUE(contents_of(folder.path("w/parts/worker2_seqlen_sample_to_metric") + extension) ==
                contents_of(golden + "partials-3-workers/worker2_thread0/seqlen_sample_to_metric" +
                            extension));
  }
}

TEST(Analyze, a_sample_of_movielens_is_a_user_however_the_work_is_divided) {
  const ScratchFolder folder;
  const std::string file = folder.write("ratings.csv", kEightRatings);
  const auto json = analyze(file, kAllMetrics, folder.path("a"), {"--json"}).json();
  EXPECT_EQ(json["samples"], 3);
  EXPECT_EQ(json["features"][0]["top_id_share"], 0.5);
  EXPECT_EQ(json["values"]["seqlen"]["median"], 3);
  const auto items = [&](const std::string& name) { return items_of(folder.path("a/" + name)); };
  EXPECT_EQ(items("seqlen/seqlen_sample_to_metric"), (DatasetItems{{3}, {4}, {1}}));
  EXPECT_EQ(items("seqlen/seqlen_index_to_sample"), (DatasetItems{{2}, {0}, {1}}));
  EXPECT_EQ(items("id_rarity/id_rarity_sample_to_metric"), (DatasetItems{{600}, {700}, {100}}));
  EXPECT_EQ(items("id_frequency/id_frequency_ids"), (DatasetItems{{10, 20, 30, 40}}));
  EXPECT_EQ(items("id_frequency/id_frequency_metric_value"), (DatasetItems{{4, 2, 1, 1}}));

  const auto expected = results_in(folder.path("a"));
  for (const int count : {1, 2, 3, 7}) {
    const std::string world = std::to_string(count);
    analyze(file, kAllMetrics, folder.path("sort" + world), {"--world", world});
    analyze_by_workers(file, kAllMetrics, folder.path("workers" + world), count);
    for (const char* mode : {"sort", "workers"}) {
      EXPECT_EQ(results_in(folder.path(mode + world)), expected) << mode << world;
    }
  }
  analyze(file, kAllMetrics, folder.path("files"), {"--world", "4", "--through-files"});
  EXPECT_EQ(results_in(folder.path("files")), expected);
  EXPECT_EQ(analyze(file, "seqlen", folder.path("b"), {"--by-row", "--json"}).json()["samples"], 8);
  analyze(file, "id_frequency", folder.path("b"), {"--num-embeddings", "4"});
  EXPECT_EQ(items_of(folder.path("b/id_frequency/id_frequency_metric_value")),
            (DatasetItems{{3, 0, 5, 0}}));
}

TEST(Analyze, processes_and_a_pipe_give_the_same_files) {
  const ScratchFolder folder;
  analyze(folder.write("r.csv", kEightRatings), kAllMetrics, folder.path("sim"));
  const std::string command = std::string("shardsim analyze --metric ") + kAllMetrics;
  const Outcome at_once = run_in_shell(
      folder, "for i in 0 1 2 3; do " + command +
                  " r.csv --out a/b --num-workers 4 --worker-id $i & done; wait; cat r.csv | " +
                  command + " /dev/stdin --out a/b --merge");
  EXPECT_EQ(at_once.status, 0) << at_once.err;
  EXPECT_EQ(results_in(folder.path("a/b")), results_in(folder.path("sim")));

  const Outcome job =
      run_in_shell(folder, command + " r.csv --out m --backend mpi --world 4 --json");
  if (job.status == 3) GTEST_SKIP() << job.err;
  EXPECT_EQ(job.json()["backend"], "mpi") << job.err;
  EXPECT_EQ(results_in(folder.path("m")), results_in(folder.path("sim")));
}

TEST(Analyze, reads_criteo_csv_and_json_lines) {
  std::string criteo;
  for (const int filled : {26, 24}) {
    criteo += "1";
    for (int i = 0; i < 13; ++i) criteo += "\t5";
    for (int i = 0; i < 26; ++i) criteo += i < filled ? "\t68fd1e64" : "\t";
    criteo += "\n";
  }
  const std::vector<std::tuple<std::string, std::string, AnalyzeWords, DatasetItems>> cases = {
      {"day.tsv", criteo, {}, {{26}, {24}}},
      {"day.tsv", criteo, {"--feature", "cat_0", "--feature", "cat_25"}, {{2}, {1}}},
      {"a.csv", "shop,item\n5,a\n2,\n5,b\n", {}, {{2}, {1}, {2}}},
      {"a.csv", "shop,item\n5,a\n2,\n5,b\n", {"--group-by", "Shop"}, {{0}, {2}}},
      {"a.jsonl", "{\"item\": [1, 2, 3]}\n{\"item\": []}\n{\"item\": 7}\n", {}, {{3}, {0}, {1}}}};
  for (const auto& [name, text, flags, lengths] : cases) {
    const ScratchFolder folder;
    const Outcome outcome = analyze(folder.write(name, text), "seqlen", folder.path("o"), flags);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(items_of(folder.path("o/seqlen/seqlen_sample_to_metric")), lengths) << name;
  }
}

TEST(Analyze, bad_input_is_explained_and_leaves_the_earlier_results) {
  const ScratchFolder folder;
  const std::string good = folder.write("good.csv", kEightRatings);
  const std::string out = folder.path("o");
  analyze(good, "seqlen", out);
  const auto earlier = results_in(out);
  const std::vector<std::pair<Outcome, std::string>> refusals = {
      {analyze(good, "seqln", out), "seqlen"},
      {call({"analyze", good, "--metric", "seqlen"}), "needs --out"},
      {analyze(good, "seqlen", good + "/o"), "cannot make the directory"},
      {analyze(good, "seqlen", out, {"--feature", "film"}), "no feature"},
      {analyze(good, "seqlen", out, {"--worker-id", "0"}), "needs --num-workers"},
      {analyze(good, "seqlen", out, {"--num-workers", "2"}), "needs --worker-id or --merge"},
      {analyze(good, "seqlen", out, {"--num-workers", "2", "--worker-id", "2"}), "--worker-id"},
      {analyze(good, "seqlen", out, {"--merge", "--world", "2"}), "excludes"},
      {analyze(good, "seqlen", out, {"--merge"}), "no parts to merge"},
      {analyze(good, "seqlen", out, {"--plan", kUnevenScenario}), "--metric id_frequency"},
      {analyze(folder.write("empty.csv", "a,b\n"), "seqlen", out), "no samples"},
      {analyze(folder.write("cut.csv", kEightRatings + std::string("9,1")), "seqlen", out),
       "cut.csv:10"},
      {analyze(folder.write("key.csv", "a,b\n1,2\n,3\n"), "seqlen", out, {"--group-by", "a"}),
       "key.csv:3"}};
  for (const auto& [outcome, words] : refusals) {
    EXPECT_EQ(outcome.status, 2) << words;
    EXPECT_THAT(outcome.err, HasSubstr(words));
  }
  EXPECT_EQ(results_in(out), earlier);
}

struct AdvisedPlanOutcome {
  nlohmann::json advice;
  nlohmann::json before;  ///< What `plan` says of the table, and then with the advice.
  nlohmann::json after;
};

// Two hundred users have `bag_length` movies each, spread over the first `id_range` of 40,000 rows.
AdvisedPlanOutcome plan_for_bags(int bag_length, int id_range, const std::string& table_keys) {
  const ScratchFolder folder;
  std::string ratings = "userId,movieId,rating\n";
  for (int i = 0; i < 200 * bag_length; ++i) {
    ratings += std::to_string(i % 200) + "," + std::to_string(i * 7919LL % id_range) + ",4\n";
  }
  const std::string model = folder.write(
      "model.toml",
      "world_size = 4\nbatch_size = 512\ndata.path = 'r.csv'\n[[tables]]\nname = 'movie'\n"
      "num_embeddings = 40000\nembedding_dim = 64\n" +
          table_keys);
  const auto advice = analyze(folder.write("r.csv", ratings), "id_frequency", folder.path("o"),
                              {"--plan", model, "--json"})
                          .json()["plan"];
  AnalyzeWords words = {"plan", model, "--json"};
  const auto before = call(words).json()["tables"][0];
  for (const auto& change : advice["set"]) words.insert(words.end(), {"--set", change});
  return {advice, before, call(words).json()["tables"][0]};
}

TEST(Analyze, measured_bag_lengths_change_the_plan) {
  const auto outcome =
      plan_for_bags(100, 40000, "sharding_types = ['table_wise', 'data_parallel']");
  EXPECT_EQ(outcome.advice["set"].dump(), R"(["tables.movie.pooling_factor=100.0"])");
  EXPECT_EQ(outcome.before["sharding_type"], "table_wise");
  EXPECT_EQ(outcome.after["sharding_type"], "data_parallel");
  EXPECT_EQ(outcome.advice["measured"]["tables"][0]["sharding_type"], "data_parallel");
}

TEST(Analyze, measured_skew_changes_the_plan_and_even_ids_do_not) {
  const std::string row_wise = "sharding_type = 'row_wise'";
  const auto even = plan_for_bags(50, 40000, row_wise);
  EXPECT_EQ(even.after, even.before);
  const auto skewed = plan_for_bags(50, 1000, row_wise);
  EXPECT_EQ(skewed.advice["unmeasured"]["tables"][0]["busiest_shard_share"], 1.0);
  EXPECT_EQ(skewed.advice["measured"]["tables"][0]["busiest_shard_share"], 0.25);
  EXPECT_EQ(skewed.before["shards"][0]["sizes"][0], 10000);
  EXPECT_EQ(skewed.after["shards"][0]["sizes"][0], 250);

  // No cut between rows can share out one row.
  const std::string either = "min_partition = 32\nsharding_types = ['row_wise', 'column_wise']";
  EXPECT_EQ(plan_for_bags(50, 40000, either).after["sharding_type"], "row_wise");
  EXPECT_EQ(plan_for_bags(50, 1, either).after["sharding_type"], "column_wise");
}

TEST(Analyze, its_bugs_are_caught_under_any_schedule_and_other_commands_refuse_them) {
  std::vector<std::string> ids;
  for (const sim::KnownBug& bug : cli::load_known_bugs("fixtures/bugs")) {
    if (bug.form != sim::BugForm::Analyzer) continue;
    ids.push_back(bug.id);
    const sim::Reproduction reproduction = cli::reproduce(bug);
    EXPECT_TRUE(reproduction.ok() && reproduction.near_miss) << bug.id;
    for (const char* seed : {"1", "2", "3", "4"}) {
      const auto replay = [&](AnalyzeWords words) {
        words.insert(words.end(), {"--schedule-seed", seed, "--json"});
        return call(words);
      };
      EXPECT_EQ(replay(reproduction.clean.replay).status, 0);
      const Outcome faulty = replay(reproduction.faulty.replay);
      EXPECT_EQ(faulty.status, 1);
      EXPECT_EQ(faulty.json()["findings"][0]["check"], bug.expected_check);
    }
    for (const Outcome& refusal :
         {call({"fuzz", "--inject", bug.id}), call({"run", kUnevenScenario, "--inject", bug.id})}) {
      EXPECT_EQ(refusal.status, 2);
      EXPECT_THAT(refusal.err, HasSubstr("in the data analyzer"));
    }
    EXPECT_EQ(call({"analyze", bug.faulty_scenario, "--verify", "--inject", kUnevenBug}).status, 2);
    EXPECT_EQ(
        call({"analyze", bug.faulty_scenario, "--verify", "--set", "worker_ranks=[9]"}).status, 2);
  }
  EXPECT_EQ(ids, sim::analyzer_bugs());
}

}  // namespace
}  // namespace shardsim::test
