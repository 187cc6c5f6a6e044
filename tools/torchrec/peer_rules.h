#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/verify/run.h"

// Judges a scenario by what is known of TorchRec, without a copy of it.
namespace shardsim::sim::targets {

/// The check that holds the result, whichever device the job is for.
inline constexpr std::string_view kPeerCheck = "as-torchrec";

struct Peer {
  std::string_view name;  ///< As `--as` spells it.
  bool on_gpu = false;    ///< What fails on the CPU alone is then unchecked, and no finding.
};

[[nodiscard]] const Peer& torchrec();
[[nodiscard]] std::vector<std::string> peer_names();
/// Requires one of `peer_names`.
[[nodiscard]] const Peer& peer_named(std::string_view name);

/// Adds `kPeerCheck` to the result of running the scenario with these options: a finding for each
/// known fault, under any plan that TorchRec may choose, and an unchecked entry for whatever was
/// never confirmed on it. Requires a scenario that passes preflight.
void add_peer_verdict(const Peer& peer, const Scenario& scenario, const RunOptions& options,
                      RunResult& result);

/// The id of a fault that a target would meet, given shardsim's own plan and batches.
[[nodiscard]] std::optional<std::string> fault_on_target(const Peer& peer,
                                                         const Scenario& scenario);

}  // namespace shardsim::sim::targets
