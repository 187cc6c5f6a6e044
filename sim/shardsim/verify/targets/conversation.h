#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "shardsim/verify/run.h"
#include "shardsim/verify/targets/declaration.h"
#include "shardsim/verify/targets/process.h"

namespace shardsim::sim::targets {

/// The `kind` of the findings about a target that has ended, or gone silent.
inline constexpr std::string_view kTargetCrash = "crash";
inline constexpr std::string_view kTargetHang = "hang";

/// What any answer may take, beyond what its request calls for.
inline constexpr std::size_t kSpareAnswerBytes = std::size_t{1} << 24U;

/// Sends a request to a target, and gives up on an answer of more than `most_bytes`.
using Ask = std::function<Exchange(std::string request, std::size_t most_bytes)>;

/// Takes a target that has said hello through a scenario that has passed preflight, and judges its
/// answers. Throws ProtocolError for nonsense.
[[nodiscard]] RunResult converse(const Ask& ask, const Declaration& declaration,
                                 const Scenario& scenario, const RunOptions& options);

/// The result of a scenario that was not run.
[[nodiscard]] RunResult skipped_result(const Scenario& scenario, const std::string& reason);

}  // namespace shardsim::sim::targets
