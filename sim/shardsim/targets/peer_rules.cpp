#include "shardsim/targets/peer_rules.h"

#include <fmt/core.h>

#include <array>

namespace shardsim::sim::targets {
namespace {

std::string check_name_of(const Peer& peer) { return fmt::format("as-{}", peer.name); }

/// `place` is the table or pool, and any step.
void note_rule(const Peer& peer, const PeerRule& rule, Finding place, PeerVerdict& verdict) {
  constexpr std::array<std::string_view, 3> kEffects = {"fails on this", "answers wrongly",
                                                        "could not be tried on this"};
  place.message =
      fmt::format("{} {:?}{}: {} {} ({}): {}{}{}", rule.holds != nullptr ? "table" : "pool",
                  place.table, place.step < 0 ? "" : fmt::format(", step {}", place.step),
                  peer.title, kEffects[static_cast<std::size_t>(rule.effect)], rule.id, rule.reason,
                  rule.way_round.empty() ? "" : " Way round: ", rule.way_round);
  if (rule.effect == Effect::Unchecked) {
    verdict.warnings.push_back(
        {fmt::format("unchecked-on-{}", peer.name), place.message, place.table});
    return;
  }
  place.check = check_name_of(peer);
  place.kind = rule.id;
  verdict.findings.push_back(std::move(place));
}

void apply_pool_rules(const Peer& peer, const Scenario& scenario, PeerVerdict& verdict) {
  const World world = world_of(scenario);
  for (const PoolConfig& pool : scenario.pools) {
    const bool spans_world = pool.sharding_type == PoolSharding::RowWise;
    for (const PeerRule& rule : peer.rules) {
      if (rule.holds_for_pool == nullptr) continue;
      ++verdict.compared;
      if (!rule.holds_for_pool(pool, spans_world ? world.size : world.local_size)) continue;
      note_rule(peer, rule, {.table = pool.name}, verdict);
    }
  }
}

}  // namespace

PeerVerdict apply_rules(const Peer& peer, const Scenario& scenario, bool deals) {
  const PlannedCase planned(scenario);
  PeerVerdict verdict;
  apply_pool_rules(peer, scenario, verdict);
  std::vector<std::pair<const PeerRule*, std::size_t>> waiting;
  for (std::size_t index = 0; index < planned.config.tables.size(); ++index) {
    for (const PeerRule& rule : peer.rules) {
      if (rule.holds == nullptr) continue;
      if (rule.effect != Effect::Unchecked) ++verdict.compared;
      if (!rule.holds({planned, index})) continue;
      if (rule.holds_in_step != nullptr) {
        waiting.emplace_back(&rule, index);
      } else {
        note_rule(peer, rule, {.table = planned.config.tables[index].name}, verdict);
      }
    }
  }
  if (!deals || waiting.empty()) return verdict;
  const std::unique_ptr<Dealer> dealer = make_dealer(scenario);
  for (auto step = dealer->next(); step && !waiting.empty(); step = dealer->next()) {
    std::erase_if(waiting, [&](const auto& entry) {
      const PlannedTable table(planned, entry.second);
      const bool holds = entry.first->holds_in_step(table, *step);
      if (holds)
        note_rule(peer, *entry.first, {.step = step->info.step, .table = table.config.name},
                  verdict);
      return holds;
    });
  }
  return verdict;
}

void add_peer_verdict(const Peer& peer, const PeerVerdict& verdict, RunResult& result) {
  CheckResult check{check_name_of(peer), CheckStatus::Pass, verdict.compared};
  if (verdict.compared == 0) check = {.name = check.name, .reason = "no rule had a table to judge"};
  if (!verdict.findings.empty()) check.status = CheckStatus::Fail;
  Verdict& whole = result.verdict;
  whole.checks.push_back(check);
  whole.findings.insert(whole.findings.end(), verdict.findings.begin(), verdict.findings.end());
  whole.warnings.insert(whole.warnings.end(), verdict.warnings.begin(), verdict.warnings.end());
  result.ok = result.ok && verdict.findings.empty();
}

}  // namespace shardsim::sim::targets
