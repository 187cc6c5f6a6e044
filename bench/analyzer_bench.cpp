// The analyzer: batched against per-item writing, and time and memory against the size of the data.
// It writes to the system's temporary folder.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "child_cost.h"
#include "shardsim/data/analyzer/indexed_builder.h"
#include "shardsim/runner/analysis_run.h"

namespace shardsim::analysis {
namespace {

struct BenchFolder {
  std::string path = std::filesystem::temp_directory_path() /
                     ("shardsim-analyzer-bench-" + std::to_string(::getpid()));

  BenchFolder() { std::filesystem::create_directory(path); }
  ~BenchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

// A million items of one element, as a per-sample metric has, with the index and the syncs.
void write_items(benchmark::State& state) {
  constexpr std::int64_t kItemCount = std::int64_t{1} << 20;
  static double per_item_seconds = 0;
  const BenchFolder folder;
  const std::vector<std::int64_t> ones(state.range(0), 1);
  const std::clock_t start = std::clock();
  for ([[maybe_unused]] auto iteration : state) {
    StagedFiles staged({.directory = folder.path});
    IndexedDatasetBuilder builder(staged, "items", IntegerType::U16);
    for (std::int64_t done = 0; done < kItemCount; done += count_of(ones)) {
      ones.size() == 1 ? builder.add_item(ones) : builder.add_items(ones, ones);
    }
    builder.finalize();
    staged.commit();
  }
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  if (ones.size() == 1) per_item_seconds = seconds;
  if (per_item_seconds > 0) state.counters["x_per_item"] = per_item_seconds / seconds;
}

BENCHMARK(write_items)
    ->ArgName("items_per_call")
    ->Arg(1)
    ->Arg(64)
    ->Arg(65536)
    ->Iterations(3)
    ->Unit(benchmark::kMillisecond);

// Users take turns, so that grouping has to sort. There are twenty rows a user.
void write_ratings(const std::string& path, std::int64_t row_count, std::int64_t id_count) {
  std::ofstream file(path);
  file << "userId,movieId,rating\n";
  for (std::int64_t row = 0; row < row_count; ++row) {
    const Random random = Random(1).at(row);
    file << random.at(0).below(row_count / 20) << ',' << random.at(1).below(id_count) << ",4\n";
  }
}

void analyze_ratings(const std::string& folder, const std::string& group_by, bool through_files) {
  const Workspace workspace{.directory = folder};
  SampleReader reader(folder + "/ratings.csv");
  const SpooledSamples samples = read_samples(reader, {{"movie"}, group_by}, workspace);
  static_cast<void>(
      sim::analyze_on_ranks({.samples = &samples,
                             .metrics = {Metric::Seqlen, Metric::IdRarity, Metric::IdFrequency},
                             .workspace = workspace},
                            {.world_size = 2, .through_files = through_files}));
}

// All three metrics on two simulated ranks. Ratios are to the first run of the same name.
void scale(benchmark::State& state, const std::string& group_by, bool through_files) {
  static std::map<std::pair<std::string, bool>, bench::ChildCost> first_costs;
  const BenchFolder folder;
  write_ratings(folder.path + "/ratings.csv", state.range(0), state.range(1));
  bench::ChildCost cost;
  for ([[maybe_unused]] auto iteration : state) {
    cost = bench::measure_in_child([&] {
      analyze_ratings(folder.path, group_by, through_files);
      return std::optional(0.0);
    });
    state.SetIterationTime(cost.seconds);
  }
  if (!cost.answer) return state.SkipWithError("the analysis failed");
  const bench::ChildCost& first =
      first_costs.try_emplace({group_by, through_files}, cost).first->second;
  state.counters["peak_MiB"] = cost.peak_mib;
  state.counters["x_time"] = cost.seconds / first.seconds;
  state.counters["x_memory"] = cost.peak_mib / first.peak_mib;
}

void tenfold(benchmark::internal::Benchmark* runs) {
  runs->ArgNames({"rows", "ids"})->Args({1'000'000, 50'000})->Args({10'000'000, 50'000});
  runs->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(scale, by_row, "", false)->Apply(tenfold)->Args({1'000'000, 500'000});
BENCHMARK_CAPTURE(scale, by_user, "user", false)->Apply(tenfold);
BENCHMARK_CAPTURE(scale, by_row_through_files, "", true)->Apply(tenfold);

}  // namespace
}  // namespace shardsim::analysis
