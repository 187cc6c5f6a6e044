#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/checks/check_results.h"
#include "shardsim/checks/judge/phases.h"
#include "shardsim/oracle/checkpoint.h"

namespace shardsim::sim::checks {

/// What links a run to the checkpoints before and after it.
struct CheckpointLink {
  /// What the checkpoint that the ranks load must hold; null if they load none.
  const oracle::SavedState* loaded = nullptr;
  /// By table, the residents that the ranks told the user they dropped. Set before their initial
  /// state is reported.
  std::vector<std::int64_t> admitted_drops;
  /// Gets the verified last state, unless it is null.
  oracle::SavedState* saved = nullptr;
  /// Another run goes on from this one, so the digest leaves the last state to it.
  bool is_continued = false;
};

/// Puts the oracle into the loaded state, and holds the ranks' initial state against it.
void check_checkpoint_roundtrip(ModelUnderTest& tested, const CheckpointLink& link,
                                const StateReports& reports, CheckResults& results);

}  // namespace shardsim::sim::checks
