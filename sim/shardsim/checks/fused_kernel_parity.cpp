// Proves that an unfused reference of the model, with the fused and the dense kernel swapped, has
// the same bits in every output, weight, optimizer state and position weight. It thus sees the
// last-place errors that fit inside the oracle's intervals.
//
// It leaves out a mistake that both kernels share, or that lies outside them.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

bool same_floats(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && !first_differing_bits(a, b);
}

bool same_shard_state(const ShardState& a, const ShardState& b) {
  return a.table == b.table && a.shard == b.shard && a.complete == b.complete &&
         a.optimizer_steps == b.optimizer_steps && a.collision_steps == b.collision_steps &&
         a.residents == b.residents && a.values.rows == b.values.rows &&
         same_floats(a.values.weights, b.values.weights) &&
         same_floats(a.values.momentum1, b.values.momentum1) &&
         same_floats(a.values.exp_avg_sq, b.values.exp_avg_sq);
}

void fail_parity(const Site& site, std::string_view message, CheckResults& results) {
  results.fail(Check::FusedKernelParity, site,
               fmt::format("with the other kernel, rank {} {}", site.rank, message));
}

/// The two may report different rows, so the unfused reference is held against the model that
/// `state` went into.
void compare_unfused_shard(const Site& site, const oracle::ShardModel& shard,
                           const ShardState& state, const ShardState& unfused,
                           CheckResults& results) {
  std::vector<std::int64_t> changed_rows;
  if (!state.complete) changed_rows = state.values.rows;
  std::ranges::sort(changed_rows);
  if (const auto difference =
          first_difference(shard, unfused.values, unfused.complete, changed_rows)) {
    std::string message = difference->observation();
    if (difference->observed) message += fmt::format(" instead of {}", difference->expected);
    return fail_parity(site, message, results);
  }
  if (unfused.optimizer_steps != state.optimizer_steps) {
    return fail_parity(site,
                       fmt::format("counts {} optimizer steps instead of {}",
                                   unfused.optimizer_steps, state.optimizer_steps),
                       results);
  }
  if (unfused.collision_steps != state.collision_steps ||
      (state.complete && unfused.complete && unfused.residents != state.residents)) {
    fail_parity(site, fmt::format("has another collision table in shard {}", state.shard), results);
  }
}

}  // namespace

void check_output_parity(const RankStep& at, const OutputProduced& output,
                         const OutputProduced* unfused, CheckResults& results) {
  if (!at.tested.has_unfused || unfused == nullptr) return;
  if (unfused->outputs.size() != output.outputs.size()) {
    return fail_parity(
        at.site(),
        fmt::format("has {} outputs instead of {}", unfused->outputs.size(), output.outputs.size()),
        results);
  }
  for (std::int32_t lookup = 0; lookup < count_of(output.outputs); ++lookup) {
    const Vectors& own = output.outputs[lookup];
    const Vectors& other = unfused->outputs[lookup];
    results.count_exact(Check::FusedKernelParity, count_of(own.values));
    if (other.count != own.count || other.width != own.width ||
        other.values.size() != own.values.size()) {
      fail_parity(at.site(lookup),
                  fmt::format("outputs {} x {} in {} values instead of {} x {}", other.count,
                              other.width, other.values.size(), own.count, own.width),
                  results);
    } else if (const auto i = first_differing_bits(own.values, other.values)) {
      fail_parity(at.site(lookup),
                  fmt::format("outputs {} instead of {} for its vector {}, column {}",
                              other.values[*i], own.values[*i], *i / own.width, *i % own.width),
                  results);
    }
  }
}

bool are_identical(const StateReported& state, const StateReported& unfused) {
  return std::ranges::equal(state.shards, unfused.shards, same_shard_state) &&
         std::ranges::equal(state.position_weights, unfused.position_weights, same_floats);
}

void check_state_parity(const ModelUnderTest& tested, const Site& site, const StateReported& state,
                        const StateReported* unfused, CheckResults& results) {
  if (!tested.has_unfused) return;
  for (const ShardState& shard : state.shards) {
    results.count_exact(Check::FusedKernelParity, value_count(shard.values));
  }
  for (const std::vector<float>& weights : state.position_weights) {
    results.count_exact(Check::FusedKernelParity, count_of(weights));
  }
  if (unfused == nullptr) return;
  if (const auto wrong = malformed_state(tested, site.rank, *unfused)) {
    return fail_parity({site.step, site.rank, -1, wrong->table, wrong->lookup}, wrong->message,
                       results);
  }
  for (std::size_t place = 0; place < state.shards.size(); ++place) {
    const Holding& holding = tested.holdings[site.rank][place];
    compare_unfused_shard({.step = site.step, .rank = site.rank, .table = holding.table},
                          tested.shard(holding), state.shards[place], unfused->shards[place],
                          results);
  }
  for (std::int32_t lookup = 0; lookup < tested.lookup_count(); ++lookup) {
    const std::vector<float>& own = state.position_weights[lookup];
    const std::vector<float>& other = unfused->position_weights[lookup];
    if (const auto i = first_differing_bits(own, other)) {
      fail_parity({.step = site.step, .rank = site.rank, .lookup = lookup},
                  fmt::format("has {} as position weight {} instead of {}", other[*i], *i, own[*i]),
                  results);
    }
  }
}

}  // namespace shardsim::sim::checks
