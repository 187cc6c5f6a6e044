#pragma once

#include <bit>
#include <bitset>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardsim/checks/model_under_test.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/oracle/interval.h"

namespace shardsim::sim::checks {

/// Where something was compared; -1 for what does not apply.
struct Site {
  std::int64_t step = -1;
  Rank rank = -1;
  Rank peer = -1;
  std::int32_t table = -1;
  std::int32_t lookup = -1;
};

[[nodiscard]] inline bool same_bits(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
}

/// "exactly 0.5", or "between 0.49 and 0.51".
[[nodiscard]] std::string describe(oracle::Interval expected);

/// What the launches of one run have added up to so far.
struct Tally {
  Tally() { verdict.checks.resize(kCheckCount); }

  /// A warning that an earlier launch has given is not repeated.
  void warn(Warning warning);
  /// The verdict, in which each check that could not have failed is skipped, with the reason.
  [[nodiscard]] Verdict closed() const;

  Verdict verdict;  ///< Its checks have only their counts, and the status of those that failed.
  std::bitset<kCheckCount> events;
  std::string_view cut_short;  ///< Why the run left out steps, if it did.
  bool hides_updates = false;  ///< An update during an evaluation would have changed nothing.
  bool is_on_processes = false;
  std::optional<Capabilities> target;
};

/// Counts one launch's comparisons into a tally, and keeps the first finding of each check and
/// table.
class CheckResults {
 public:
  CheckResults(const ModelUnderTest& tested, Tally& tally)
      : tested_(tested), tally_(tally), changed_weights_(tested.table_count()) {}

  void count(Check check, std::int64_t compared) { result_of(check).compared += compared; }

  /// Numbers compared bit for bit.
  void count_exact(Check check, std::int64_t compared) {
    result_of(check).compared += compared;
    result_of(check).exact += compared;
  }

  /// Counts one number, and says whether it is finite and as expected. The comparison is
  /// inconclusive if `idle`, what doing nothing would have left, would pass too.
  [[nodiscard]] bool admits(Check check, oracle::Interval expected, float observed, float idle) {
    CheckResult& result = result_of(check);
    ++result.compared;
    ++(expected.is_exact()       ? result.exact
       : expected.contains(idle) ? result.inconclusive
                                 : result.bounded);
    return expected.contains(observed) && std::isfinite(observed);
  }

  /// See `CheckInfo::awaits_event`.
  void note_event(Check check) { tally_.events.set(static_cast<std::size_t>(check)); }
  [[nodiscard]] bool has_seen_event(Check check) const {
    return tally_.events.test(static_cast<std::size_t>(check));
  }

  /// Weights that would have failed reference-update had they stayed as they were.
  void count_changed_weights(std::int32_t table, std::int64_t count) {
    changed_weights_[table] += count;
    if (count > 0) note_event(Check::ReferenceUpdate);
  }
  [[nodiscard]] std::int64_t changed_weights(std::int32_t table) const {
    return changed_weights_[table];
  }

  /// The message gets the site's table, feature and step in front.
  void fail(Check check, const Site& site, std::string_view message,
            std::optional<Element> element = std::nullopt);
  /// For a finding that already reads on its own.
  void fail(Check check, Finding finding) { tally_.verdict.fail(check, std::move(finding)); }

  [[nodiscard]] bool has_findings() const { return !tally_.verdict.findings.empty(); }
  [[nodiscard]] bool has_failed(Check check) const {
    return result_of(check).status == CheckStatus::Fail;
  }
  [[nodiscard]] std::int64_t compared(Check check) const { return result_of(check).compared; }

 private:
  [[nodiscard]] CheckResult& result_of(Check check) const {
    return tally_.verdict.result_of(check);
  }

  const ModelUnderTest& tested_;
  Tally& tally_;
  std::vector<std::int64_t> changed_weights_;  ///< By table.
  std::set<std::pair<Check, std::int32_t>> reported_;
};

}  // namespace shardsim::sim::checks
