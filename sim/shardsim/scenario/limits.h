#pragma once

#include <cstddef>
#include <cstdint>

#include "shardsim/scenario/scenario.h"

// How many things a scenario may have. The limits of single values stand with their keys, and
// docs/commands.md has them all.
namespace shardsim::sim {

inline constexpr std::size_t kMaxScenarioBytes = std::size_t{16} << 20U;
inline constexpr std::int64_t kMaxTableCount = 16'384;  ///< Of tables and pools together.
inline constexpr std::int64_t kMaxLookupCount = 65'536;
inline constexpr std::int64_t kMaxNameBytes = 1024;
/// The planner tries each table on every rank.
inline constexpr std::int64_t kMaxTablesTimesRanks = std::int64_t{1} << 25U;

/// Throws ConfigError past any of them. It is quick, so it comes before planning.
void require_within_limits(const Scenario& scenario);

}  // namespace shardsim::sim
