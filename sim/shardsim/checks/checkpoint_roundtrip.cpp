// Proves that, after a load, every rank has bit for bit the weights, optimizer state, residents and
// position weights that were saved, or the oracle's conversion of them, and that the user was told
// of every resident that was dropped.
//
// It leaves out MCH's pending history and the rows that 2D replicas have yet to average, which no
// rank reports. A mistake in them shows in the following steps.
#include "shardsim/checks/checkpoint_roundtrip.h"

#include <fmt/core.h>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

void fail_load(const Site& site, const std::string& difference, CheckResults& results) {
  results.fail(Check::CheckpointRoundtrip, site,
               fmt::format("after loading, rank {} {}", site.rank, difference));
}

void check_loaded_shard(const ModelUnderTest& tested, const Holding& holding,
                        const ShardState& state, CheckResults& results) {
  const Site site{.rank = holding.rank, .table = holding.table};
  const oracle::TableModel& model = tested.models[holding.table];
  results.count_exact(Check::CheckpointRoundtrip,
                      value_count(state.values) + count_of(state.residents) + 1);
  if (const oracle::CollisionModel* collision = model.collision(holding.key.row_shard)) {
    if (const auto difference = collision_difference(site, *collision, state, results)) {
      fail_load(site, *difference, results);
    }
  }
  if (const auto difference = first_difference(tested.shard(holding), state.values, true, {})) {
    fail_load(site,
              fmt::format("{}, where the saved state gives {}", difference->observation(),
                          difference->expected),
              results);
  }
  if (state.optimizer_steps != model.training_steps()) {
    fail_load(site,
              fmt::format("counts {} optimizer steps, but {} were saved", state.optimizer_steps,
                          model.training_steps()),
              results);
  }
}

void check_loaded_positions(const ModelUnderTest& tested, Rank rank, const StateReported& state,
                            CheckResults& results) {
  for (std::int32_t lookup = 0; lookup < tested.lookup_count(); ++lookup) {
    const Lookup& at = tested.lookups[lookup];
    const std::vector<float>& saved = tested.models[at.table].position_weights(at.feature_index);
    if (saved.empty()) continue;
    results.count_exact(Check::CheckpointRoundtrip, count_of(saved));
    if (const auto i = first_differing_bits(saved, state.position_weights[lookup])) {
      fail_load({.rank = rank, .lookup = lookup},
                fmt::format("has {} as position weight {}, but {} was saved",
                            state.position_weights[lookup][*i], *i, saved[*i]),
                results);
    }
  }
}

}  // namespace

void check_checkpoint_roundtrip(ModelUnderTest& tested, const CheckpointLink& link,
                                const StateReports& reports, CheckResults& results) {
  std::vector<std::int64_t> drops(tested.table_count());
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    drops[table] = oracle::restore((*link.loaded)[table], tested.models[table]);
  }
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    const StateReported& state = *reports.model.of(rank);
    // shape-invariants reports it next.
    if (malformed_state(tested, rank, state)) return;
    for (std::size_t place = 0; place < state.shards.size(); ++place) {
      check_loaded_shard(tested, tested.holdings[rank][place], state.shards[place], results);
    }
    check_loaded_positions(tested, rank, state, results);
  }
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    const auto admitted = table < count_of(link.admitted_drops) ? link.admitted_drops[table] : 0;
    if (admitted == drops[table]) continue;
    results.fail(Check::CheckpointRoundtrip, {.table = table},
                 fmt::format("the load dropped {} residents, but told the user of {}", drops[table],
                             admitted));
  }
}

}  // namespace shardsim::sim::checks
