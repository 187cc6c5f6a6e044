#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/checks/model_under_test.h"
#include "shardsim/core/observer.h"

// A run's digest is the sum, modulo 2^64, of a hash of each value and its global place. It thus
// depends on no order of arrival, and on the plan and the world only where the values do.
namespace shardsim::sim::checks {

/// Of one rank's well-formed outputs.
[[nodiscard]] std::uint64_t digest_outputs(const ModelUnderTest& tested, const ModelledStep& step,
                                           Rank rank, const std::vector<Vectors>& outputs);

/// Of the weights and state of the touched rows, and of the position weights.
[[nodiscard]] std::uint64_t digest_state(const ModelUnderTest& tested);

}  // namespace shardsim::sim::checks
