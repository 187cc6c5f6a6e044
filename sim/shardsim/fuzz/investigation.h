#pragma once

#include "shardsim/fuzz/campaign.h"

namespace shardsim::sim::fuzz {

/// Shrinks the failure's case, running each candidate in a worker, so that a crash or a hang can be
/// shrunk too. Returns false if `options.proceed` cut it short.
[[nodiscard]] bool investigate(const CampaignOptions& options, Failure& failure);

}  // namespace shardsim::sim::fuzz
