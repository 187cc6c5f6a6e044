#pragma once

#include <cstdint>

#include "shardsim/checks/verdict.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim::sim::checks {

/// Whose code the ranks run. The types of the library's own errors say what went wrong, while
/// whatever a user's program throws is a rank-error.
enum class RankCode : std::uint8_t { Library, User };

/// The one map from what ended a run to a check, for every backend and command.
[[nodiscard]] Finding finding_of(const RuntimeFailure& failure, RankCode code = RankCode::Library);

void check_runtime(const RuntimeReport& runtime, CheckResults& results);

}  // namespace shardsim::sim::checks
