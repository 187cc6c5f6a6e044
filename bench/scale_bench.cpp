// The simulator's time and memory against ranks and steps. Run it from the repository's root.
#include <benchmark/benchmark.h>

#include <map>
#include <string>

#include "child_cost.h"
#include "shardsim/core/random.h"
#include "shardsim/plan/planner.h"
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
  Scenario scenario =
      with_world(load_scenario(name + ".toml"), static_cast<std::int32_t>(state.range(0)));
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
BENCHMARK_CAPTURE(simulator, dlrm_v2, "fixtures/scenarios/dlrm-v2")
    ->Args({8, 3})
    ->Args({8, 30})
    ->Args({32, 3})
    ->Args({128, 3})
    ->Args({1024, 0})
    ->Apply(once_each);

// Its table is soon touched all over.
BENCHMARK_CAPTURE(simulator, mch_light, "fixtures/scenarios/mch-light")
    ->Args({8, 30})
    ->Args({8, 300})
    ->Args({32, 30})
    ->Args({128, 30})
    ->Apply(once_each);

// Two tiny row-wise tables, so that what grows is the pairs of ranks.
BENCHMARK_CAPTURE(simulator, tiny, "bench/cases/tiny")
    ->Args({64, 2})
    ->Args({640, 2})
    ->Args({4096, 2})
    ->Apply(once_each);

// Against making their plan once.
void layouts_of_many_tables(benchmark::State& state) {
  Scenario scenario{.world_size = 512, .local_world_size = 8};
  for (std::int64_t table = 0; table < 2000; ++table) {
    const Random random = Random(1).at(table);
    scenario.embeddings.tables.push_back(
        {.name = "t" + std::to_string(table),
         .num_embeddings = std::int64_t{100} << random.at(0).below(21),
         .embedding_dim = std::int64_t{16} << random.at(1).below(5)});
  }
  const Cost plan = bench::measure_in_child([&]() -> std::optional<double> {
    return count_of(make_plan(embeddings_of(scenario), world_of(scenario)).tables);
  });
  for ([[maybe_unused]] auto iteration : state) {
    const Cost cost = measure(scenario, true);
    if (!cost.answer) return state.SkipWithError("the run did not pass");
    state.SetIterationTime(cost.seconds);
    state.counters["peak_MiB"] = cost.peak_mib;
    state.counters["x_plan"] = cost.seconds / plan.seconds;
  }
}

BENCHMARK(layouts_of_many_tables)->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace shardsim::sim
