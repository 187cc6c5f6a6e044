// Proves that a shard resets just the rows that the oracle's collision table hands to new owners,
// to their initial weights and no optimizer state; that its residents, with their rows and
// statistics, are the oracle's; and so that no two of them share a row. The counts behind
// a training step's hit rates must be the oracle's too.
//
// It leaves out the residents of a large shard between its complete reports. A wrong one shows in
// id-routing as soon as it is looked up.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

void check_reset_rows(const Site& site, const oracle::ShardModel& shard,
                      const std::vector<std::int64_t>& expected, const RowValues& reset,
                      CheckResults& results) {
  const auto fail = [&](Check check, const std::string& message) {
    results.fail(check, site, fmt::format("rank {} {}", site.rank, message));
  };
  if (const auto wrong = malformed_rows(shard, reset)) {
    return fail(Check::ShapeInvariants, wrong->message + ", among the rows that it reset");
  }
  std::vector<std::int64_t> rows = reset.rows;
  std::ranges::sort(rows);
  const auto differing = std::ranges::mismatch(rows, expected);
  const bool has_extra = differing.in1 != rows.end();
  if (differing.in2 != expected.end() && (!has_extra || *differing.in2 < *differing.in1)) {
    return fail(Check::EvictionReset, fmt::format("does not reset row {}, which has a new owner",
                                                  shard.rows().begin + *differing.in2));
  }
  if (has_extra) {
    return fail(Check::EvictionReset, fmt::format("resets row {}, which has no new owner",
                                                  shard.rows().begin + *differing.in1));
  }
  results.count_exact(Check::EvictionReset, value_count(reset));
  if (const auto difference = first_difference(shard, reset, false, {})) {
    fail(Check::EvictionReset, fmt::format("{} just after its reset, which should give {}",
                                           difference->observation(), difference->expected));
  }
}

void check_counts(const Site& site, const RemapCounts& actual, const RemapCounts& expected,
                  CheckResults& results) {
  const auto text_of = [](const RemapCounts& counts) {
    return fmt::format("{} ids, {} hits, {} misses, {} inserts, {} evictions and {} empty slots",
                       counts.ids, counts.hits, counts.misses, counts.inserts, counts.evictions,
                       counts.empty_slots);
  };
  if (actual == expected) return;
  results.fail(Check::EvictionReset, site,
               fmt::format("rank {} counts {}, where the oracle has {}", site.rank, text_of(actual),
                           text_of(expected)));
}

std::string describe_resident(const Resident& resident) {
  return fmt::format("id {} at local row {} with count {} and time {}", resident.id, resident.row,
                     resident.count, resident.time);
}

std::optional<std::string> shared_row(std::vector<Resident> residents) {
  std::ranges::stable_sort(residents, {}, &Resident::row);
  const auto first = std::ranges::adjacent_find(residents, {}, &Resident::row);
  if (first == residents.end()) return std::nullopt;
  return fmt::format("has ids {} and {} in the same local row {}", first->id, (first + 1)->id,
                     first->row);
}

void check_narrowed_residents(const Site& site, const oracle::CollisionModel& model,
                              const std::vector<Resident>& residents, CheckResults& results) {
  std::map<std::int64_t, std::int64_t> ids_by_row;
  for (const Resident& resident : residents) ids_by_row[resident.row] = resident.id;
  for (const auto& [id, resident] : model.residents()) {
    const auto observed = ids_by_row.find(resident.row);
    if (observed != ids_by_row.end() && check_narrowing(site, id, observed->second, results))
      return;
  }
}

}  // namespace

void check_evictions(const RankStep& at, std::span<const Eviction> evictions,
                     CheckResults& results) {
  const RowValues none;
  std::size_t matched_count = 0;
  for (const Holding& holding : at.tested.holdings[at.rank]) {
    if (!at.tested.config.tables[holding.table].managed_collision) continue;
    const auto eviction = std::ranges::find_if(evictions, [&](const Eviction& candidate) {
      return candidate.table == holding.table && candidate.shard == holding.shard;
    });
    const Site site{.step = at.step.number(), .rank = at.rank, .table = holding.table};
    const oracle::TableStep& expected = at.step.tables[holding.table];
    check_reset_rows(site, at.tested.shard(holding), expected.reset_rows[holding.key.row_shard],
                     eviction == evictions.end() ? none : eviction->reset, results);
    if (eviction == evictions.end()) continue;
    ++matched_count;
    // A target has no counts, and a GPU keeps none in evaluation.
    if (at.tested.is_outside || !at.step.inputs->info.training || results.has_findings()) continue;
    check_counts(site, eviction->counts, expected.counts[holding.key.row_shard], results);
  }
  if (matched_count == evictions.size()) return;
  results.fail(
      Check::EvictionReset, at.site(),
      fmt::format("rank {} evicts from {} shards, of which only {} are its collision tables",
                  at.rank, evictions.size(), matched_count));
}

std::optional<std::string> collision_difference(const Site& site,
                                                const oracle::CollisionModel& model,
                                                const ShardState& state, CheckResults& results) {
  if (!state.complete) return std::nullopt;
  results.count_exact(Check::EvictionReset, count_of(model.residents()));
  results.count(Check::LosslessIntegers, count_of(model.residents()));
  const auto differing = std::ranges::mismatch(state.residents, model.residents(), {}, {},
                                               [](const auto& entry) { return entry.second; });
  const bool has_observed = differing.in1 != state.residents.end();
  const bool has_expected = differing.in2 != model.residents().end();
  if (!has_observed && !has_expected) return std::nullopt;
  check_narrowed_residents(site, model, state.residents, results);
  if (auto shared = shared_row(state.residents)) return shared;
  return fmt::format("has {} in shard {}, where the oracle has {}",
                     has_observed ? describe_resident(*differing.in1) : "no further resident",
                     state.shard, has_expected ? describe_resident(differing.in2->second) : "none");
}

void check_stray_reset(const Site& site, const RowDifference& difference, CheckResults& results) {
  if (!difference.looks_reset) return;
  results.fail(Check::EvictionReset, site,
               fmt::format("rank {} {} instead of {}: the row was reset, but has no new owner",
                           site.rank, difference.observation(), difference.expected));
}

}  // namespace shardsim::sim::checks
