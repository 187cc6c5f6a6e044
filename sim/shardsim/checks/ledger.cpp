#include "shardsim/checks/ledger.h"

#include <fmt/core.h>

#include <algorithm>

namespace shardsim::sim::checks {
namespace {

std::string_view reason_to_skip(Check check) {
  switch (check) {
    case Check::IdRouting:
    case Check::LosslessIntegers:
      return "no batch had any ids";
    case Check::ReferenceForward:
      return "no batch had any outputs";
    case Check::ReferenceUpdate:
      return "no row was trained";
    case Check::FusedKernelParity:
      return "no twin with the other kernel had anything to compare";
    case Check::ReplicaAgreement:
      return "nothing was replicated across ranks";
    case Check::CollectiveMatch:
      return "no collective was matched";
    case Check::HappensBefore:
      return "no access to a buffer was tracked";
    case Check::DevicePlacement:
      return "no operand was tracked";
    case Check::EvictionReset:
      return "no id was admitted to a collision table";
    case Check::ReadOnly:
      return "no step evaluated";
    case Check::CheckpointRoundtrip:
      return "no checkpoint was saved or loaded";
    default:
      return "the ranks reported nothing to compare";
  }
}

}  // namespace

std::string describe(oracle::Interval expected) {
  if (expected.is_exact()) return fmt::format("exactly {}", static_cast<float>(expected.low));
  if (!expected.is_finite()) return "a value that may overflow or divide by zero";
  return fmt::format("between {:.10g} and {:.10g}", expected.low, expected.high);
}

void Ledger::fail(Check check, const Site& site, std::string_view message,
                  std::optional<Element> element) {
  const std::int32_t table = site.lookup >= 0 ? subject_.lookups[site.lookup].table : site.table;
  if (!reported_.emplace(check, table).second) return;
  if (element) element->rank = site.rank;
  Finding finding{.step = site.step, .element = std::move(element)};
  std::string place;
  if (table >= 0) {
    finding.table = subject_.config.tables[table].name;
    place = fmt::format("table {:?}", finding.table);
  }
  if (site.lookup >= 0) {
    finding.feature = subject_.lookups[site.lookup].feature;
    place += fmt::format(", feature {:?}", finding.feature);
  }
  if (site.step >= 0) place += fmt::format("{}step {}", place.empty() ? "" : ", ", site.step);
  finding.message = fmt::format("{}{}{}", place, place.empty() ? "" : ": ", message);
  if (site.rank >= 0) finding.ranks.push_back(site.rank);
  if (site.peer >= 0 && site.peer != site.rank) finding.ranks.push_back(site.peer);
  std::ranges::sort(finding.ranks);
  fail(check, std::move(finding));
}

void Ledger::fail(Check check, Finding finding) {
  result_of(check).status = CheckStatus::Fail;
  finding.check = kCheckNames[static_cast<std::size_t>(check)];
  findings_.push_back(std::move(finding));
}

void Ledger::close(std::string_view cut_short, Verdict& verdict) const {
  verdict.checks.assign(results_.begin(), results_.end());
  for (std::size_t index = 0; index < results_.size(); ++index) {
    const auto check = static_cast<Check>(index);
    CheckResult& result = verdict.checks[index];
    result.name = kCheckNames[index];
    if (result.status == CheckStatus::Fail) continue;
    result.status = result.compared > 0 ? CheckStatus::Pass : CheckStatus::Skipped;
    if (result.status == CheckStatus::Pass) continue;
    const bool own_reason = cut_short.empty() || check == Check::CheckpointRoundtrip;
    result.reason = own_reason ? reason_to_skip(check) : cut_short;
  }
  verdict.findings = findings_;
}

}  // namespace shardsim::sim::checks
