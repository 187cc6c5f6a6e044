// Whole verified cases, with every check, the oracle and the unfused reference. Run it from the
// repository's root.
#include <benchmark/benchmark.h>

#include <string>

#include "shardsim/core/names.h"
#include "shardsim/fuzz/outcome.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {
namespace {

void verified_case(benchmark::State& state, const std::string& model) {
  const std::string type(name_of(static_cast<ShardingType>(state.range(0))));
  const Scenario scenario =
      load_scenario("bench/cases/" + model + ".toml",
                    {"tables.*.sharding_type=" + type, "tables.*.min_partition=4"});
  state.SetLabel(type);
  RunOptions options;
  for ([[maybe_unused]] auto iteration : state) {
    if (!run_scenario(scenario, options).ok) return state.SkipWithError("the run did not pass");
    ++options.schedule_seed;
  }
}

void every_type(benchmark::internal::Benchmark* runs) {
  runs->DenseRange(0, count_of(names_of<ShardingType>()) - 1)->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(verified_case, torchrec_test, "torchrec-test")->Apply(every_type);
BENCHMARK_CAPTURE(verified_case, fuzzer_size, "fuzzer-size")->Apply(every_type);

// The fuzzer's first cases, as its workers draw and examine them.
void fuzzer_cases(benchmark::State& state) {
  const fuzz::CaseSpace space;
  std::int64_t number = 0;
  for ([[maybe_unused]] auto iteration : state) {
    const fuzz::Outcome outcome = fuzz::examine(fuzz::case_at(space, number++), "", run_scenario);
    if (outcome.failed()) return state.SkipWithError(outcome.message.c_str());
  }
  state.SetItemsProcessed(number);
}

BENCHMARK(fuzzer_cases)->Iterations(400)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace shardsim::sim
