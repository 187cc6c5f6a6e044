#include "shardsim/checks/check_results.h"

#include <fmt/core.h>

#include <algorithm>

namespace shardsim::sim::checks {
namespace {

std::string_view reason_to_skip(Check check) {
  switch (check) {
    case Check::IdRouting:
      return "no batch had any ids";
    case Check::LosslessIntegers:
      return "no id was above 2^24, so none could lose bits";
    case Check::ReferenceForward:
      return "no batch had any outputs";
    case Check::ReferenceUpdate:
      return "no update was large enough to tell from none";
    case Check::FusedKernelParity:
      return "no twin with the other kernel had anything to compare";
    case Check::ReplicaAgreement:
      return "nothing was replicated across ranks";
    case Check::CollectiveMatch:
      return "no collective was matched";
    case Check::HappensBefore:
      return "no two streams used one buffer";
    case Check::DevicePlacement:
      return "no operand was tracked";
    case Check::EvictionReset:
      return "no trained row was evicted";
    case Check::ReadOnly:
      return "no step evaluated";
    case Check::CheckpointRoundtrip:
      return "no checkpoint was saved or loaded";
    default:
      return "the ranks reported nothing to compare";
  }
}

bool awaits_event(Check check) {
  return check == Check::LosslessIntegers || check == Check::ReferenceUpdate ||
         check == Check::HappensBefore || check == Check::EvictionReset;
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

void CheckResults::fail(Check check, Finding finding) {
  result_of(check).status = CheckStatus::Fail;
  finding.check = name_of_check(check);
  findings_.push_back(std::move(finding));
}

// Every optimizer but SGD has a state that an update changes, and so has a remapper.
bool CheckResults::hides_updates() const {
  const bool moved_nothing =
      results_[static_cast<std::size_t>(Check::ReferenceUpdate)].compared > 0 &&
      !has_seen_event(Check::ReferenceUpdate);
  return std::ranges::all_of(tested_.config.tables, [&](const TableConfig& table) {
    return table.optimizer.type == OptimizerType::Sgd && !table.managed_collision &&
           !table.feature_processor && (moved_nothing || table.optimizer.learning_rate == 0);
  });
}

void CheckResults::close(std::string_view cut_short, Verdict& verdict) const {
  verdict.checks.assign(results_.begin(), results_.end());
  for (std::size_t index = 0; index < results_.size(); ++index) {
    const auto check = static_cast<Check>(index);
    CheckResult& result = verdict.checks[index];
    result.name = kCheckNames[index];
    if (result.status == CheckStatus::Fail) continue;
    const bool lacks_event = awaits_event(check) && !has_seen_event(check);
    const bool is_blind = check == Check::ReadOnly && result.compared > 0 && hides_updates();
    const bool could_have_failed =
        result.compared > result.inconclusive && !lacks_event && !is_blind;
    result.status = could_have_failed ? CheckStatus::Pass : CheckStatus::Skipped;
    if (could_have_failed) continue;
    if (!cut_short.empty() && check != Check::CheckpointRoundtrip) {
      result.reason = cut_short;
    } else if (is_blind) {
      result.reason = "an update would have changed nothing";
    } else if (result.compared > 0 && !lacks_event) {
      result.reason = "every comparison was inconclusive";
    } else {
      result.reason = reason_to_skip(check);
    }
  }
  verdict.findings = findings_;
}

}  // namespace shardsim::sim::checks
