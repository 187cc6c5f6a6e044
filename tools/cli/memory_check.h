#pragma once

#include <cstdint>

#include "tools/cli/console.h"

namespace shardsim::sim {
struct MemoryNeed;
struct Scenario;
}  // namespace shardsim::sim

// Refusals for lack of memory. Each is an EnvironmentError that says what to change.
namespace shardsim::cli {

/// What runs the ranks.
struct RankHosts {
  std::int32_t rank_count = 1;
  bool are_processes = false;
};

/// Refuses work, before it starts, that is sure to need more than there is.
void require_memory(const sim::MemoryNeed& need, RankHosts ranks, const Console& console);

/// The same for `fuzz`, whose workers each have a share. `around` may be null.
void require_memory_to_fuzz(const sim::Scenario* around, std::int32_t largest_world,
                            std::int32_t worker_count);

/// Stops work that has taken nearly all that it can have, before the system kills it.
void require_memory_to_go_on(const Console& console);

}  // namespace shardsim::cli
