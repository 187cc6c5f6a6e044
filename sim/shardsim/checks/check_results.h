#pragma once

#include <array>
#include <bit>
#include <bitset>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardsim/checks/model_under_test.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/oracle/interval.h"

namespace shardsim::sim::checks {

/// In the order of kCheckNames.
enum class Check : std::uint8_t {
  Preflight,
  GlobalSizeAgreement,
  ExactCover,
  ShapeInvariants,
  IdRouting,
  LosslessIntegers,
  ReferenceForward,
  ReferenceUpdate,
  FusedKernelParity,
  ReplicaAgreement,
  CollectiveMatch,
  NoDeadlock,
  RankError,
  HappensBefore,
  DevicePlacement,
  EvictionReset,
  ReadOnly,
  ExactlyOnce,
  CheckpointRoundtrip,
};

[[nodiscard]] constexpr std::string_view name_of_check(Check check) {
  return kCheckNames[static_cast<std::size_t>(check)];
}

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

/// Counts comparisons, and keeps the first finding of each check and table.
class CheckResults {
 public:
  explicit CheckResults(const ModelUnderTest& tested)
      : tested_(tested), changed_weights_(tested.table_count()) {}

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

  /// Some checks also compare what lies still, which shows nothing about the event that they are
  /// for. They pass only once it has occurred.
  void note_event(Check check) { events_.set(static_cast<std::size_t>(check)); }
  [[nodiscard]] bool has_seen_event(Check check) const {
    return events_.test(static_cast<std::size_t>(check));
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
  void fail(Check check, Finding finding);

  [[nodiscard]] bool has_findings() const { return !findings_.empty(); }
  [[nodiscard]] bool has_failed(Check check) const {
    return results_[static_cast<std::size_t>(check)].status == CheckStatus::Fail;
  }

  /// Fills in the checks and the findings. One that could not have failed is skipped, for the
  /// reason that is its own or else for `cut_short`, if that is not empty.
  void close(std::string_view cut_short, Verdict& verdict) const;

 private:
  [[nodiscard]] bool hides_updates() const;
  CheckResult& result_of(Check check) { return results_[static_cast<std::size_t>(check)]; }

  const ModelUnderTest& tested_;
  std::array<CheckResult, kCheckNames.size()> results_;
  std::bitset<kCheckNames.size()> events_;
  std::vector<std::int64_t> changed_weights_;  ///< By table.
  std::vector<Finding> findings_;
  std::set<std::pair<Check, std::int32_t>> reported_;
};

}  // namespace shardsim::sim::checks
