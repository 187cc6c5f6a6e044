#pragma once

#include <functional>
#include <string>

#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// Checks `property` with RapidCheck on rank counts from 1 to 16, and fails the current test with
/// the shrunk case. The seed is fixed unless RC_PARAMS is set, as in "seed=7 max_success=5000".
void for_all_worlds(const std::function<void(Choices&, std::int32_t world_size)>& property,
                    int case_count = 120);

/// Within a property: fails it unless `holds`, with the scenario written to a file and the command
/// that replays it.
void require(bool holds, const std::string& message, const Scenario& scenario,
             const RunOptions& options);

/// Within a property: runs the scenario, and fails the property if that gives a finding.
RunResult require_clean_run(const Scenario& scenario, const RunOptions& options);

/// A schedule, with nothing else changed.
[[nodiscard]] RunOptions any_schedule(Choices& choices);

}  // namespace shardsim::sim
