// MCH's time per id in a full shard, against its size, its policy and the skew of the ids.
#include <benchmark/benchmark.h>

#include <cmath>

#include "shardsim/collision/remapper.h"
#include "shardsim/core/names.h"
#include "shardsim/core/random.h"
#include "shardsim/plan/planner.h"

namespace shardsim {
namespace {

constexpr std::int64_t kIdsPerStep = 16'384;

/// Uniform over four ids for each slot, or with odds of about 1 / k for the k-th of 2^31.
void draw_ids(Random random, bool zipf, std::int64_t slot_count, std::vector<std::int64_t>& ids) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ids[i] = zipf ? static_cast<std::int64_t>(std::exp2(31 * random.at(i).unit()))
                  : random.at(i).below(4 * slot_count);
  }
}

void mch(benchmark::State& state) {
  const std::int64_t slot_count = state.range(0);
  const auto policy = static_cast<EvictionPolicy>(state.range(1));
  const bool zipf = state.range(2) != 0;
  const TableConfig table{.name = "t",
                          .num_embeddings = slot_count,
                          .embedding_dim = 4,
                          .managed_collision = ManagedCollisionConfig{.eviction_policy = policy}};
  const TablePlan plan = make_plan({.tables = {table}}, {}).tables[0];
  const auto remapper = make_remapper(1, table, plan, plan.shards[0]);
  std::vector<std::int64_t> ids(kIdsPerStep);
  std::vector<std::int64_t> rows(kIdsPerStep);
  const RemapRun run{0, ids, rows};
  const auto draw = [&] { draw_ids(Random(1).at(remapper->step_count()), zipf, slot_count, ids); };
  do {
    draw();
    benchmark::DoNotOptimize(remapper->remap({}, {&run, 1}));
  } while (remapper->last_counts().empty_slots > 0);

  RemapCounts counts;
  for ([[maybe_unused]] auto iteration : state) {
    state.PauseTiming();
    draw();
    state.ResumeTiming();
    benchmark::DoNotOptimize(remapper->remap({}, {&run, 1}));
    counts += remapper->last_counts();
  }
  const auto id_count = static_cast<double>(counts.ids);
  state.SetLabel(std::string(name_of(policy)));
  state.counters["per_id"] = {id_count, benchmark::Counter::kIsRate | benchmark::Counter::kInvert};
  state.counters["hits"] = static_cast<double>(counts.hits) / id_count;
  state.counters["evictions"] = static_cast<double>(counts.evictions) / id_count;
}

BENCHMARK(mch)
    ->ArgNames({"slots", "policy", "zipf"})
    ->ArgsProduct({{10'000, 1'000'000}, {0, 1, 2}, {0, 1}})
    ->Iterations(128)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace shardsim
