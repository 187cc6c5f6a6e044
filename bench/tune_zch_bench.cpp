// The time and memory of tune-zch against the length of a file and its distinct ids.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "child_cost.h"
#include "shardsim/core/random.h"
#include "tools/tune_zch/sweep.h"

namespace shardsim::sim {
namespace {

// The ids are skewed and scattered, and the times random, so the file must be sorted.
void write_clicks(const std::string& path, std::int64_t sample_count, std::int64_t id_count) {
  std::ofstream file(path);
  file << "timestamp,item\n";
  for (std::int64_t sample = 0; sample < sample_count; ++sample) {
    const Random random = Random(1).at(sample);
    const std::int64_t item = random.at(0).below(random.at(1).below(id_count) + 1);
    file << random.at(2).below(1'000'000'000) << ',' << Random(item).bits() << '\n';
  }
}

// Ratios are to the first run.
void tune_zch(benchmark::State& state) {
  const std::string path = std::filesystem::temp_directory_path() /
                           ("shardsim-bench-" + std::to_string(::getpid()) + ".csv");
  write_clicks(path, state.range(0), state.range(1));
  bench::ChildCost cost;
  for ([[maybe_unused]] auto iteration : state) {
    cost = bench::measure_in_child([&] {
      return static_cast<double>(
          tuning::tune({.paths = {path}, .world_size = 4}).features[0].profile.distinct_count);
    });
    state.SetIterationTime(cost.seconds);
  }
  std::filesystem::remove(path);
  if (!cost.answer) return state.SkipWithError("the tuning failed");
  static const bench::ChildCost first = cost;
  state.counters["distinct"] = *cost.answer;
  state.counters["peak_MiB"] = cost.peak_mib;
  state.counters["x_time"] = cost.seconds / first.seconds;
  state.counters["x_memory"] = cost.peak_mib / first.peak_mib;
}

BENCHMARK(tune_zch)
    ->Args({200'000, 10'000})
    ->Args({2'000'000, 10'000})
    ->Args({200'000, 1'000'000})
    ->ArgNames({"samples", "ids"})
    ->Iterations(1)
    ->UseManualTime()
    ->Unit(benchmark::kSecond);

}  // namespace
}  // namespace shardsim::sim
