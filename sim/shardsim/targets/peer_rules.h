#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/runner/run.h"
#include "shardsim/targets/support.h"

// What is known of another library, as rules that need no copy of it to apply.
namespace shardsim::sim::targets {

enum class Effect : std::uint8_t {
  Fails,           ///< It raises an error, crashes or hangs.
  AnswersWrongly,  ///< It goes on with wrong values.
  Unchecked,       ///< Nobody could run it there, so this is a warning and no failure.
};

struct PeerRule {
  std::string_view id;  ///< Also the folder of the smallest scenario that confirms it.
  Effect effect;
  std::string_view reason;
  std::string_view way_round;
  bool (*holds)(const PlannedTable&) = nullptr;
  /// If given, it must also hold for some step.
  bool (*holds_in_step)(const PlannedTable&, const DealtStep&) = nullptr;
  /// In place of the two above, for a rule about pools. One copy is cut over `rank_count` ranks.
  bool (*holds_for_pool)(const PoolConfig&, std::int32_t rank_count) = nullptr;
};

struct Peer {
  std::string_view name;   ///< As `--as` spells it.
  std::string_view title;  ///< With the version that the rules were confirmed on.
  std::span<const PeerRule> rules;
};

[[nodiscard]] const Peer& torchrec();

/// A finding, or for what is unchecked a warning, for each rule and table that it holds for.
struct PeerVerdict {
  std::vector<Finding> findings;
  std::vector<Warning> warnings;
  std::int64_t compared = 0;
};

/// Requires a scenario that passes preflight. Deals its steps if a rule needs them, unless told not
/// to.
[[nodiscard]] PeerVerdict apply_rules(const Peer& peer, const Scenario& scenario,
                                      bool deals = true);

/// Adds the rules to a result as one more check, "as-" and the peer's name.
void add_peer_verdict(const Peer& peer, const PeerVerdict& verdict, RunResult& result);

}  // namespace shardsim::sim::targets
