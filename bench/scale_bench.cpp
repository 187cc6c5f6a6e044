// The simulator's time and memory against ranks and steps. Run it from the repository's root.
#include <benchmark/benchmark.h>

#include <map>
#include <string>

#include "child_cost.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {
namespace {

using Cost = bench::ChildCost;

// The answer is the MiB that a passing run moved.
Cost measure(const Scenario& scenario, bool metadata_only) {
  return bench::measure_in_child([&]() -> std::optional<double> {
    const RunResult result = run_scenario(scenario, {.metadata_only = metadata_only});
    if (!result.ok) return std::nullopt;
    return static_cast<double>(result.moved_bytes) / 0x1p20;
  });
}

// Ratios are to the first run of the same scenario. No steps stands for the metadata alone.
void simulator(benchmark::State& state, const std::string& name) {
  static std::map<std::string, Cost> first_costs;
  Scenario scenario = with_world(load_scenario("fixtures/scenarios/" + name + ".toml"),
                                 static_cast<std::int32_t>(state.range(0)));
  scenario.steps = state.range(1);
  Cost cost;
  for ([[maybe_unused]] auto iteration : state) {
    cost = measure(scenario, scenario.steps == 0);
    state.SetIterationTime(cost.seconds);
  }
  if (!cost.answer) return state.SkipWithError("the run did not pass");
  state.counters["peak_MiB"] = cost.peak_mib;
  if (scenario.steps == 0) return;
  const Cost& first = first_costs.try_emplace(name, cost).first->second;
  state.counters["moved_MiB"] = *cost.answer;
  state.counters["x_moved"] = *cost.answer / *first.answer;
  state.counters["x_time"] = cost.seconds / first.seconds;
  state.counters["x_memory"] = cost.peak_mib / first.peak_mib;
}

void once_each(benchmark::internal::Benchmark* runs) {
  runs->ArgNames({"ranks", "steps"})->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
}

// Its huge tables meet new rows at every step.
BENCHMARK_CAPTURE(simulator, dlrm_v2, "dlrm-v2")
    ->Args({8, 3})
    ->Args({8, 30})
    ->Args({32, 3})
    ->Args({128, 3})
    ->Args({1024, 0})
    ->Apply(once_each);

// Its table is soon touched all over.
BENCHMARK_CAPTURE(simulator, mch_light, "mch-light")
    ->Args({8, 30})
    ->Args({8, 300})
    ->Args({32, 30})
    ->Args({128, 30})
    ->Apply(once_each);

}  // namespace
}  // namespace shardsim::sim
