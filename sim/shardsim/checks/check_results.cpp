#include "shardsim/checks/check_results.h"

#include <fmt/core.h>

#include <algorithm>

namespace shardsim::sim::checks {
namespace {

/// Empty if the check could have failed.
std::string_view reason_to_skip(const CheckInfo& info, const Tally& tally) {
  const CheckResult& result = tally.verdict.result_of(info.check);
  const bool lacks_event =
      info.awaits_event && !tally.events.test(static_cast<std::size_t>(info.check));
  const bool is_blind = info.check == Check::ReadOnly && result.compared > 0 && tally.hides_updates;
  if (result.compared > result.inconclusive && !lacks_event && !is_blind) return {};
  if (info.needs_simulator && tally.is_on_processes) return "only the simulator tracks buffers";
  if (tally.target && result.compared == 0 && !info.target_reason.empty() &&
      (info.target_capability == nullptr || !((*tally.target).*info.target_capability))) {
    return info.target_reason;
  }
  if (!tally.cut_short.empty() && info.check != Check::CheckpointRoundtrip) return tally.cut_short;
  if (is_blind) return "an update would have changed nothing";
  if (result.compared > 0 && !lacks_event) return "every comparison was inconclusive";
  SHARDSIM_ASSERT(!info.skip_reason.empty());
  return info.skip_reason;
}

}  // namespace

std::string describe(oracle::Interval expected) {
  if (expected.is_exact()) return fmt::format("exactly {}", static_cast<float>(expected.low));
  if (!expected.is_finite()) return "a value that may overflow or divide by zero";
  return fmt::format("between {:.10g} and {:.10g}", expected.low, expected.high);
}

void CheckResults::fail(Check check, const Site& site, std::string_view message,
                        std::optional<Element> element) {
  const std::int32_t table = site.lookup >= 0 ? tested_.lookups[site.lookup].table : site.table;
  if (!reported_.emplace(check, table).second) return;
  if (element) element->rank = site.rank;
  Finding finding{.step = site.step, .element = std::move(element)};
  std::string place;
  if (table >= 0) {
    finding.table = tested_.config.tables[table].name;
    place = fmt::format("table {:?}", finding.table);
  }
  if (site.lookup >= 0) {
    finding.feature = tested_.lookups[site.lookup].feature;
    place += fmt::format(", feature {:?}", finding.feature);
  }
  if (site.step >= 0) place += fmt::format("{}step {}", place.empty() ? "" : ", ", site.step);
  finding.message = fmt::format("{}{}{}", place, place.empty() ? "" : ": ", message);
  if (site.rank >= 0) finding.ranks.push_back(site.rank);
  if (site.peer >= 0 && site.peer != site.rank) finding.ranks.push_back(site.peer);
  std::ranges::sort(finding.ranks);
  fail(check, std::move(finding));
}

void Tally::warn(Warning warning) {
  if (std::ranges::count(verdict.warnings, warning.message, &Warning::message) > 0) return;
  verdict.warnings.push_back(std::move(warning));
}

Verdict Tally::closed() const {
  Verdict whole = verdict;
  for (const CheckInfo& info : kChecks) {
    CheckResult& result = whole.result_of(info.check);
    result.name = info.name;
    if (result.status == CheckStatus::Fail) continue;
    result.reason = reason_to_skip(info, *this);
    result.status = result.reason.empty() ? CheckStatus::Pass : CheckStatus::Skipped;
  }
  return whole;
}

}  // namespace shardsim::sim::checks
