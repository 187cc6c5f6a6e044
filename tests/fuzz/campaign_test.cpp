#include "shardsim/fuzz/campaign.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "shardsim/scenario/format/format.h"

namespace shardsim::sim::fuzz {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

/// Stands in for a run in which every rank finished and all held.
RunResult clean_result(const Scenario& scenario, const RunOptions& options) {
  return {.world_size = scenario.world_size,
          .schedule_seed = options.schedule_seed,
          .verdict = {.checks = {{"no-deadlock", CheckStatus::Pass, scenario.world_size}}}};
}

std::int64_t cases_with(const std::vector<Tally>& tallies, const std::string& name) {
  const auto tally = std::ranges::find(tallies, name, &Tally::name);
  return tally == tallies.end() ? -1 : tally->cases;
}

std::string story_of(const CampaignResult& result) {
  std::string story = std::to_string(result.case_count) + " cases\n";
  for (const Tally& edge : result.coverage.edges) story += std::to_string(edge.cases) + " ";
  for (const Failure& failure : result.failures) {
    story += "\n" + failure.check + ": " + failure.message + "\ncase " +
             std::to_string(failure.case_number) + "\n" + to_toml(failure.smallest.scenario);
  }
  return story;
}

/// The one failure of a campaign whose runs do `mishap` on three ranks or more.
Failure failure_from(const std::function<void(RunResult&)>& mishap, CampaignOptions options = {}) {
  options.case_count = 40;
  options.worker_count = 2;
  options.run = [&](const Scenario& scenario, const RunOptions& given) {
    RunResult result = clean_result(scenario, given);
    if (scenario.world_size >= 3) mishap(result);
    return result;
  };
  const CampaignResult result = run_campaign(options);
  EXPECT_EQ(result.failures.size(), 1) << story_of(result);
  if (!options.stops_at_failure) {
    EXPECT_EQ(result.case_count, 40);
  }
  return result.failures.at(0);
}

TEST(Campaign, finds_nothing_in_the_library_and_gives_every_check_work) {
  const CampaignResult result = run_campaign({.case_count = 200, .worker_count = 2});
  EXPECT_THAT(result.failures, IsEmpty()) << story_of(result);
  EXPECT_EQ(result.case_count, 200);
  EXPECT_GE(result.rerun_count, 10);
  for (const Tally& check : result.coverage.checks) EXPECT_GT(check.cases, 0) << check.name;
  for (const char* edge : {"fewer rows than ranks", "empty shard", "empty batch", "row from 2^32",
                           "eviction of a trained row"}) {
    EXPECT_GT(cases_with(result.coverage.edges, edge), 0) << edge;
  }
}

TEST(Campaign, gives_the_same_result_on_any_number_of_workers) {
  for (const bool stops : {true, false}) {
    CampaignOptions options{.case_count = 30,
                            .inject = "mch-global-size-from-local",
                            .stops_at_failure = stops,
                            .shrinks = stops};
    const CampaignResult alone = run_campaign(options);
    ASSERT_THAT(alone.failures, testing::Not(IsEmpty()));
    EXPECT_EQ(alone.case_count, stops ? alone.failures[0].case_number + 1 : 30);
    EXPECT_EQ(alone.failures[0].needs_fault, stops);
    options.worker_count = 3;
    EXPECT_EQ(story_of(run_campaign(options)), story_of(alone));
  }
}

TEST(Campaign, outlives_and_shrinks_a_crash) {
  const Failure failure = failure_from([](RunResult&) { std::raise(SIGABRT); });
  EXPECT_EQ(failure.check, "crash");
  EXPECT_THAT(failure.message, HasSubstr("signal 6"));
  EXPECT_GT(failure.case_count, 10);
  EXPECT_EQ(failure.size.ranks, 3);
  EXPECT_EQ(failure.size.ids, 0);
}

TEST(Campaign, takes_an_exception_that_escapes_for_a_crash) {
  const Failure failure =
      failure_from([](RunResult&) { throw std::logic_error("oops"); }, {.shrinks = false});
  EXPECT_EQ(failure.check, "crash");
  EXPECT_THAT(failure.message, HasSubstr("oops"));
}

TEST(Campaign, does_not_blame_later_cases_for_a_fault_that_spoils_cuda) {
  bool is_spoilt = false;  // Each process has its own.
  const auto story_with = [&](bool stays_spoilt) {
    const auto run = [&](const Scenario& scenario, const RunOptions& given) {
      if (given.device == ComputeDevice::Cuda && (is_spoilt || scenario.world_size >= 3)) {
        is_spoilt = stays_spoilt;
        throw std::logic_error("an illegal memory access");
      }
      return clean_result(scenario, given);
    };
    const CampaignResult result =
        run_campaign({.space = {.device = ComputeDevice::Cuda}, .case_count = 20, .run = run});
    EXPECT_EQ(result.failures.at(0).size.ranks, 3);
    return story_of(result) + std::to_string(result.failures.at(0).case_count);
  };
  EXPECT_EQ(story_with(true), story_with(false));
}

TEST(Campaign, ends_a_case_that_spins_or_blocks) {
  for (const bool spins : {true, false}) {
    const CampaignResult result =
        run_campaign({.case_count = 1,
                      .case_time_limit = std::chrono::milliseconds(30),
                      .shrinks = false,
                      .run = [=](const Scenario&, const RunOptions&) -> RunResult {
                        while (true) static_cast<void>(spins ? ::getppid() : ::pause());
                      }});
    ASSERT_EQ(result.failures.size(), 1);
    EXPECT_EQ(result.failures[0].check, "hang");
  }
}

TEST(Campaign, fails_a_run_that_does_not_repeat) {
  const CampaignOptions options{.space = {.world_sizes = {3}}, .shrinks = false};
  std::uint64_t runs = 0;
  EXPECT_EQ(failure_from([&](RunResult& each) { each.verdict.digest = ++runs; }, options).check,
            "determinism");
  EXPECT_EQ(
      failure_from([&](RunResult& each) { each.schedule_fingerprint = ++runs; }, options).check,
      "determinism");
}

TEST(Campaign, fails_and_shrinks_a_result_that_depends_on_the_schedule) {
  const Failure failure =
      failure_from([](RunResult& each) { each.verdict.digest = each.schedule_seed; },
                   {.space = {.world_sizes = {4}}});
  EXPECT_EQ(failure.check, "determinism");
  EXPECT_EQ(failure.smallest.schedule_seed, 0);
  EXPECT_EQ(failure.size.ranks, 3);
}

TEST(Campaign, does_not_credit_the_injected_bug_with_a_failure_that_needs_none) {
  const Failure failure = failure_from(
      [](RunResult& each) {
        each.verdict.findings = {{"id-routing", "lost"}};
      },
      {.inject = "any", .stops_at_failure = true});
  EXPECT_FALSE(failure.needs_fault);
  EXPECT_THAT(failure.remark, HasSubstr("also fails without"));
}

TEST(Campaign, passes_on_what_the_machine_lacks) {
  EXPECT_THROW(failure_from([](RunResult&) { throw EnvironmentError("no disk"); }),
               EnvironmentError);
}

TEST(Campaign, ends_when_told_to_or_when_its_time_is_up) {
  int calls = 0;
  EXPECT_TRUE(
      run_campaign({.run = clean_result, .proceed = [&](const auto&) { return ++calls < 3; }})
          .was_interrupted);
  const CampaignResult timed =
      run_campaign({.duration = std::chrono::milliseconds(20), .run = clean_result});
  EXPECT_FALSE(timed.was_interrupted);
  EXPECT_GT(timed.case_count, 0);
}

TEST(Examination, wants_a_dead_rank_named_and_nothing_else) {
  Case given{load_scenario("fixtures/scenarios/mch-light.toml", {"faults.dead_rank=1", "steps=1"})};
  given.is_rerun = true;
  EXPECT_EQ(examine(given, "", run_scenario).check, "");
  const auto check_after = [&](const std::vector<Finding>& findings) {
    return examine(given, "",
                   [&](const Scenario&, const RunOptions&) {
                     return RunResult{.world_size = 2, .verdict = {.findings = findings}};
                   })
        .check;
  };
  const Finding named{"rank-error", "rank 1 died", 0, {1}};
  EXPECT_EQ(check_after({named}), "");
  EXPECT_EQ(check_after({}), "rank-error");
  EXPECT_EQ(check_after({{"rank-error", "rank 0 died", 0, {0}}}), "rank-error");
  EXPECT_EQ(check_after({{"rank-error", "all wait", 0, {0, 1}}}), "rank-error");
  EXPECT_EQ(check_after({named, {"id-routing", "lost"}}), "id-routing");
  given.scenario.faults.dies_at_operation = 1'000'000;
  EXPECT_EQ(examine(given, "", run_scenario).check, "");
}

TEST(Examination, fails_a_scenario_that_preflight_refuses) {
  const Outcome outcome = examine({}, "", run_scenario);
  EXPECT_EQ(outcome.check, "preflight");
  EXPECT_TRUE(outcome.was_refused);
}

TEST(Coverage, counts_what_the_run_met_and_pairs_features_within_a_table) {
  const Case given{parse_scenario(R"(
    world_size = 3
    tables = [
      { name = "a", num_embeddings = 2, embedding_dim = 1, sharding_type = "row_wise" },
      { name = "b", num_embeddings = 8589934592, embedding_dim = 1, sharding_type = "table_wise" },
      { name = "idle", num_embeddings = 9, embedding_dim = 1, pooling = "mean" }]
    batches = [{ features = { a = [[0, 1]], b = [[2147483648]] } }])")};
  Coverage coverage;
  coverage.add(examine(given, "", run_scenario).reach);
  const CoverageSummary summary = coverage.summary(false);
  for (const char* edge : {"fewer rows than ranks", "empty shard", "empty batch", "row from 2^31",
                           "both sides of a shard boundary", "table that gets no id"}) {
    EXPECT_EQ(cases_with(summary.edges, edge), 1) << edge;
  }
  for (const char* edge : {"row from 2^32", "id twice in a bag", "eviction", "one rank"}) {
    EXPECT_EQ(cases_with(summary.edges, edge), 0) << edge;
  }
  EXPECT_EQ(cases_with(summary.features, "pooling=mean"), 0);
  const auto is_missed = [&](const char* first, const char* second) {
    return std::ranges::count(summary.missed_pairs, std::array<std::string, 2>{first, second}) > 0;
  };
  EXPECT_FALSE(is_missed("huge table", "sharding_type=table_wise"));
  EXPECT_TRUE(is_missed("huge table", "sharding_type=row_wise"));
  EXPECT_FALSE(is_missed("mch", "mpzch"));
  EXPECT_FALSE(is_missed("replicas", "mch"));
  EXPECT_EQ(cases_with(coverage.summary(true).features, "mch"), -1);
}

TEST(Cases, are_legal_and_survive_being_written) {
  const CaseSpace space{.seed = 7};
  for (std::int64_t number = 0; number < 300; ++number) {
    const std::string text = to_toml(case_at(space, number).scenario);
    EXPECT_NO_THROW(preflight(parse_scenario(text))) << text;
    EXPECT_EQ(to_toml(case_at(space, number).scenario), text);
  }
  EXPECT_NE(to_toml(case_at(space, 0).scenario), to_toml(case_at({.seed = 8}, 0).scenario));
}

TEST(Cases, around_a_scenario_keep_its_model_and_vary_what_it_leaves_open) {
  const CaseSpace space{.around = parse_scenario(R"(
    world_size = 4
    tables = [
      { name = "open", num_embeddings = 50, embedding_dim = 4, optimizer = { type = "adam" } },
      { name = "set", num_embeddings = 9, embedding_dim = 2, sharding_type = "table_wise", ranks = [2] }])")};
  std::set<std::int32_t> worlds;
  std::set<PipelineType> pipelines;
  std::set<std::optional<ShardingType>> plans;
  for (std::int64_t number = 0; number < 100; ++number) {
    const Scenario scenario = case_at(space, number).scenario;
    EXPECT_NO_THROW(preflight(scenario));
    const std::vector<TableConfig>& tables = scenario.embeddings.tables;
    ASSERT_EQ(tables.size(), 2);
    EXPECT_EQ(tables[0].num_embeddings, 50);
    EXPECT_EQ(tables[0].optimizer.type, OptimizerType::Adam);
    EXPECT_EQ(tables[1].ranks, std::vector{2});
    worlds.insert(scenario.world_size);
    pipelines.insert(scenario.pipeline);
    plans.insert(tables[0].sharding_type);
  }
  EXPECT_GE(worlds.size(), 5);
  EXPECT_EQ(pipelines.size(), 7);
  EXPECT_EQ(plans.size(), 8);
}

}  // namespace
}  // namespace shardsim::sim::fuzz
