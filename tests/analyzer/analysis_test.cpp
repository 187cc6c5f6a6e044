#include <gmock/gmock.h>

#include <numeric>

#include "shardsim/data/analyzer/exchange.h"
#include "shardsim/runtime/memory_file_system.h"
#include "shardsim/runtime/simulation.h"
#include "tests/analyzer/analyzer_support.h"
#include "tools/analyze/analysis_bugs.h"
#include "tools/analyze/analysis_run.h"

namespace shardsim::sim {
namespace {

using analysis::Metric;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string findings_on(const AnalysisScenario& scenario, const AnalysisObservations& seen) {
  std::string text;
  for (const Finding& finding : judge_analysis(scenario, seen).findings) {
    text += finding.check + ": " + finding.message + "\n";
  }
  return text;
}

TEST(Analysis, generated_cases_give_the_files_of_the_naive_model) {
  for (std::uint64_t number = 0; number < 150; ++number) {
    const AnalysisScenario scenario = generate_analysis_scenario(Random(3).at(number));
    EXPECT_EQ(findings_on(scenario, observe_analysis(scenario, "", number)), "") << number;
  }
}

TEST(Analysis, more_samples_than_a_mark_or_a_scan_holds_give_them_too) {
  const AnalysisScenario scenario{
      .world_size = 3, .metrics = {"id_rarity"}, .batch_size = 3000, .samples = 33000};
  EXPECT_EQ(findings_on(scenario, observe_analysis(scenario)), "");
}

TEST(Analysis, each_bug_is_found_among_generated_cases) {
  for (const std::string& bug : analyzer_bugs()) {
    std::int64_t number = 0;
    for (; number < 100; ++number) {
      const AnalysisScenario scenario = generate_analysis_scenario(Random(3).at(number));
      if (!findings_on(scenario, observe_analysis(scenario, bug)).empty()) break;
    }
    EXPECT_LT(number, 100) << bug;
  }
}

TEST(Analysis, the_fixtures_give_their_right_shares) {
  const auto shares = [](const std::string& bug) {
    return observe_analysis(load_analysis_scenario("fixtures/bugs/" + bug + "/analysis.toml", {}))
        .shares;
  };
  EXPECT_EQ(shares("analyzer-ignores-given-worker-id").at(3), (Range{4, 8}));
  std::vector<std::int64_t> starts;
  for (const auto& share : shares("analyzer-split-ranges-run-backwards")) {
    starts.push_back(share.second.begin);
  }
  EXPECT_THAT(starts, testing::ElementsAre(0, 0, 1, 1, 2, 3, 3, 4));
}

TEST(AnalysisChecks, each_has_something_that_fails_it) {
  const AnalysisScenario scenario;
  const AnalysisObservations clean = observe_analysis(scenario);
  const std::string file = "seqlen/seqlen_index_to_sample.bin";
  using Seen = AnalysisObservations;
  const std::map<std::string, std::function<void(Seen&)>> corruptions = {
      {"exact-cover: rank 1 takes samples [4, 9)", [](Seen& seen) { ++seen.shares[1].end; }},
      {"exactly-once: sample 3 is measured 2", [](Seen& seen) { --seen.shares[1].begin; }},
      {"happens-before: rank 1 opens out/" + file,
       [&](Seen& seen) {
         seen.accesses.push_back({1, "opens", "out/" + file});
       }},
      {"no-deadlock: stuck",
       [](Seen& seen) {
         seen.failures.push_back({"no-deadlock", "stuck"});
       }},
      {"at byte 2", [&](Seen& seen) { ++seen.files[file][2]; }},
      {"has 7 bytes, and should have 8", [&](Seen& seen) { seen.files[file].pop_back(); }},
      {"is missing", [&](Seen& seen) { seen.files.erase(file); }},
      {".draft should not be there", [](Seen& seen) { seen.files[".draft"]; }}};
  for (const auto& [words, corrupt] : corruptions) {
    Seen seen = clean;
    corrupt(seen);
    EXPECT_THAT(findings_on(scenario, seen), HasSubstr(words));
  }
}

TEST(SampleSort, keeps_the_ranks_balanced_whatever_the_values) {
  constexpr std::int64_t kShare = 1000;
  for (const std::int64_t period : {1, 10, 4000}) {
    MemoryFileSystem files;
    const analysis::Workspace workspace{.files = &files, .directory = "out", .batch_size = 256};
    const RuntimeReport report = simulate({.world = {4, 4}}, [&](RankContext& rank) {
      const std::int64_t first = rank.communicator().rank() * kShare;
      Spool values(workspace);
      for (std::int64_t i = first; i < first + kShare; ++i)
        values.append(std::array{-(i % period)});
      const auto stream = rank.device().create_stream("sort");
      RecordSorter sorted(workspace);
      analysis::Exchange(*stream, rank.communicator(), workspace.batch_size)
          .sample_sort(values, {first, first + kShare}, sorted);
      EXPECT_THAT(sorted.size(), testing::AllOf(testing::Gt(750), testing::Lt(1250))) << period;
    });
    EXPECT_EQ(report.finished_ranks, 4);
  }
}

TEST(RecordSorter, is_stable_for_keys_of_any_spread) {
  for (const unsigned key_bits : {1U, 7U, 11U, 12U, 20U, 64U}) {
    MemoryFileSystem files;
    RecordSorter sorter({.files = &files, .directory = "out", .batch_size = 700});
    std::multimap<std::int64_t, std::int64_t> expected;
    for (std::int64_t i = 0; i < 5000; ++i) {
      const auto key = static_cast<std::int64_t>(Random(i % 3000).at(1).bits()) >> (64 - key_bits);
      sorter.add(key, -i);
      expected.emplace(key, -i);
    }
    std::vector<std::int64_t> keys;
    for (const auto& [key, value] : expected) keys.push_back(~key);
    sorter.add_numbered(keys, 7);
    for (std::int64_t i = 0; i < count_of(keys); ++i) expected.emplace(keys[i], 7 + i);
    std::vector<std::pair<const std::int64_t, std::int64_t>> taken;
    while (sorter.size() > 0) {
      const auto numbers = sorter.take(std::min<std::int64_t>(sorter.size(), 333));
      for (std::size_t i = 0; i < numbers.size(); i += 2) {
        taken.emplace_back(numbers[i], numbers[i + 1]);
      }
    }
    EXPECT_TRUE(std::ranges::equal(taken, expected)) << key_bits;
  }
}

TEST(IdCounts, counts_as_a_map_does_and_an_id_keeps_its_index) {
  std::vector<std::int64_t> ids = {INT64_MIN, 0, -1, INT64_MAX};
  for (std::int64_t i = 0; i < 20000; ++i)
    ids.push_back(Random(5).at(i).below(3000) << (i % 3 * 20));
  analysis::IdCounts counts;
  std::vector<std::uint32_t> first;
  std::vector<std::uint32_t> second;
  counts.count(ids, first);
  counts.count(ids, second);
  EXPECT_EQ(first, second);
  const std::vector<analysis::IdCount> entries = counts.by_index();
  std::map<std::int64_t, std::int64_t> expected;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    expected[ids[i]] += 2;
    ASSERT_EQ(entries.at(first[i]).id, ids[i]);
  }
  EXPECT_TRUE(std::ranges::equal(counts.by_id(), expected, [](auto entry, auto pair) {
    return entry.id == pair.first && entry.count == pair.second;
  }));
}

TEST(IdCounts, a_count_goes_past_32_bits_and_survives_growth) {
  analysis::IdCounts counts;
  counts.add({5, UINT32_MAX});
  std::vector<std::int64_t> ids(100);
  std::iota(ids.begin(), ids.end(), 5);
  std::vector<std::uint32_t> indices;
  for (int pass = 0; pass < 2; ++pass) counts.count(ids, indices);
  EXPECT_EQ(counts.by_id().front().count, (std::int64_t{1} << 32) + 1);
}

struct AnalysisInMemory {
  MemoryFileSystem files;
  analysis::Workspace workspace{.files = &files, .directory = "out", .batch_size = 8};

  // The samples stay in memory, so that the faults strike only the analysis.
  static analysis::SpooledSamples samples(std::uint64_t seed, const char* feature = "a") {
    analysis::SpooledSamples samples({}, {feature});
    for (const auto& bags : samples_of({.seed = seed, .samples = 12})) samples.add(bags);
    return samples;
  }

  [[nodiscard]] analysis::Job job(const analysis::SampleSource& source) const {
    return {.samples = &source,
            .metrics = {Metric::Seqlen, Metric::IdFrequency},
            .workspace = workspace};
  }

  /// Those that a reader can open.
  std::map<std::string, test::DatasetItems> datasets() {
    std::map<std::string, test::DatasetItems> found;
    for (const std::string folder : {"out/seqlen/", "out/id_frequency/"}) {
      for (const std::string& name : files.list(folder.substr(0, folder.size() - 1))) {
        if (!name.ends_with(".idx")) continue;
        found[name] = test::items_of(folder + name.substr(0, name.size() - 4), files);
      }
    }
    return found;
  }
};

TEST(Analysis, a_failure_at_any_write_leaves_old_datasets_or_new_ones_but_never_both) {
  const auto earlier = AnalysisInMemory::samples(1);
  const auto later = AnalysisInMemory::samples(2);
  const auto analyze = [](AnalysisInMemory& run, const analysis::SampleSource& source) {
    static_cast<void>(analyze_on_ranks(run.job(source), {}));
    return run.datasets();
  };
  AnalysisInMemory reference;
  const auto old_datasets = analyze(reference, earlier);
  const auto new_datasets = analyze(reference, later);
  ASSERT_NE(old_datasets, new_datasets);
  for (const WriteFault fault : {WriteFault::FailedWrite, WriteFault::Crash}) {
    std::int64_t untouched_count = 0;
    for (std::int64_t operation = 0;; ++operation) {
      AnalysisInMemory run;
      analyze(run, earlier);
      run.files.arm(fault, operation);
      try {
        analyze(run, later);
        ASSERT_FALSE(run.files.fault_has_struck());
        break;
      } catch (const EnvironmentError&) {
        if (fault == WriteFault::Crash) run.files.restart(operation);
      }
      const auto left = run.datasets();
      EXPECT_TRUE(std::ranges::includes(old_datasets, left) ||
                  std::ranges::includes(new_datasets, left))
          << operation;
      untouched_count += left == old_datasets ? 1 : 0;
      for (const std::string& name : run.files.list("out")) {
        EXPECT_TRUE(fault == WriteFault::Crash || !name.starts_with(".draft")) << name;
      }
      EXPECT_EQ(analyze(run, later), new_datasets) << operation;
      EXPECT_THAT(run.files.list("out"), testing::IsEmpty()) << operation;
    }
    EXPECT_GT(untouched_count, 30);
  }
}

TEST(Analysis, ranks_with_different_data_are_refused) {
  AnalysisInMemory run;
  const RuntimeReport report = simulate({.world = {2, 2}}, [&](RankContext& rank) {
    const auto own = AnalysisInMemory::samples(rank.communicator().rank());
    const auto stream = rank.device().create_stream("analysis");
    static_cast<void>(analysis::analyze(run.job(own), *stream, rank.communicator()));
  });
  ASSERT_TRUE(report.failure);
  EXPECT_THAT(report.failure->message, HasSubstr("rank 1 has other data"));
}

TEST(Analysis, a_rule_that_leaves_samples_out_gives_no_results) {
  AnalysisInMemory run;
  const auto samples = AnalysisInMemory::samples(1);
  analysis::Job job = run.job(samples);
  job.split = [](std::int64_t, analysis::Worker worker) { return Range{0, 6 + worker.id}; };
  EXPECT_THROW(static_cast<void>(analyze_on_ranks(job, {.world_size = 2})), ShapeError);
  EXPECT_THAT([&] { return analyze_on_ranks(job, {.world_size = 2, .through_files = true}); },
              ThrowsMessage<InputError>(HasSubstr("the parts before it end at 6")));
  EXPECT_THAT(run.datasets(), testing::IsEmpty());
}

/// A source as a user of the library writes one.
class WatchedSamples final : public analysis::SampleSource {
 public:
  [[nodiscard]] std::vector<std::string> feature_names() const override { return {"a"}; }
  [[nodiscard]] std::int64_t size() const override { return 6; }
  [[nodiscard]] std::uint64_t digest() const override { return 1; }
  void visit(Range samples,
             const std::function<void(const analysis::Bags&)>& visitor) const override {
    for (std::int64_t sample = samples.begin; sample < samples.end; ++sample) {
      visited.push_back(sample);
      visitor({std::vector<std::int64_t>(sample, 7)});
    }
  }

  mutable std::vector<std::int64_t> visited;
};

TEST(Analysis, each_sample_is_read_once_by_its_worker_and_never_by_the_merge) {
  AnalysisInMemory run;
  const WatchedSamples samples;
  analysis::Job job = run.job(samples);
  for (const std::int32_t id : {1, 0}) analysis::write_part(job, {id, 2});
  EXPECT_EQ(analysis::merge_parts(job).features.at(0).frequencies.at(0).count, 15);
  EXPECT_THAT(std::exchange(samples.visited, {}), testing::ElementsAre(3, 4, 5, 0, 1, 2));

  job.metrics.push_back(Metric::IdRarity);
  EXPECT_EQ(analyze_on_ranks(job, {.world_size = 3}).metrics.at(0).most, 5);
  EXPECT_THAT(samples.visited, testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(Merge, refuses_parts_that_are_missing_stale_mismatched_or_damaged) {
  const auto samples = AnalysisInMemory::samples(1);
  const auto changed = AnalysisInMemory::samples(2);
  const auto renamed = AnalysisInMemory::samples(1, "b");
  using Run = AnalysisInMemory;
  const auto redo = [&](Run& run, const std::function<void(analysis::Job&)>& change) {
    analysis::Job job = run.job(samples);
    change(job);
    analysis::write_part(job, {1, 3});
  };
  const std::string stem = "out/parts/worker1";
  const std::string values = stem + "_seqlen_sample_to_metric.bin";
  const std::vector<std::pair<std::string, std::function<void(Run&)>>> faults = {
      {"1 of 3 parts is missing: worker 1", [&](Run& run) { run.files.remove(stem + ".json"); }},
      {"worker 1 is stale",
       [&](Run& run) {
         analysis::write_part(run.job(changed), {1, 3});
       }},
      {R"(features "b", not "a")",
       [&](Run& run) {
         analysis::write_part(run.job(renamed), {1, 3});
       }},
      {"one of 2, not of 3",
       [&](Run& run) {
         analysis::write_part(run.job(samples), {1, 2});
       }},
      {"metrics seqlen, not seqlen,id_frequency",
       [&](Run& run) { redo(run, [](auto& job) { job.metrics.pop_back(); }); }},
      {"num_embeddings 5, not 0",
       [&](Run& run) { redo(run, [](auto& job) { job.num_embeddings = 5; }); }},
      {"a copy of worker 0's",
       [&](Run& run) {
         run.files.contents(stem + ".json") = run.files.contents("out/parts/worker0.json");
       }},
      {"JSON is malformed", [&](Run& run) { run.files.contents(stem + ".json").resize(40); }},
      {"no such file", [&](Run& run) { run.files.remove(values); }},
      {"it has 31 bytes", [&](Run& run) { run.files.contents(values).pop_back(); }},
      {"not those that it wrote", [&](Run& run) { ++run.files.contents(values)[0]; }},
      {"not those that it wrote",
       [&](Run& run) { ++run.files.contents(stem + "_id_frequency_metric_value.bin")[0]; }}};
  for (const auto& [words, spoil] : faults) {
    Run run;
    for (const std::int32_t id : {2, 0, 1}) analysis::write_part(run.job(samples), {id, 3});
    static_cast<void>(analysis::merge_parts(run.job(samples)));
    const auto merged = run.datasets();
    spoil(run);
    EXPECT_THAT([&] { return analysis::merge_parts(run.job(samples)); },
                ThrowsMessage<InputError>(HasSubstr(words)));
    EXPECT_EQ(run.datasets(), merged) << words;
  }
}

TEST(Merge, passes_over_the_leftovers_of_a_larger_run_only_when_told_the_count) {
  AnalysisInMemory run;
  const auto samples = AnalysisInMemory::samples(1);
  for (const std::int32_t count : {3, 2}) {
    for (std::int32_t id = 0; id < count; ++id) analysis::write_part(run.job(samples), {id, count});
  }
  EXPECT_THAT([&] { return analysis::merge_parts(run.job(samples)); },
              ThrowsMessage<InputError>(HasSubstr("worker 2 is one of 3, not of 2")));
  EXPECT_EQ(analysis::merge_parts(run.job(samples), 2).sample_count, 12);
}

}  // namespace
}  // namespace shardsim::sim
