#pragma once

#include <span>

#include "shardsim/runtime/group.h"
#include "shardsim/runtime/host.h"

namespace shardsim::sim::runtime {

/// Why nobody can move although some rank has not finished. `open` has the groups in which someone
/// waits, and `hosts` is by rank. The message stays a few lines long at any number of ranks.
[[nodiscard]] RuntimeFailure explain_hang(std::span<const Group* const> open,
                                          std::span<const Host* const> hosts);

}  // namespace shardsim::sim::runtime
