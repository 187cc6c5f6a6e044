#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/testing.h"

// SHARDSIM_REPLAY is "world=3,schedule=5" or "case=17". It narrows each sweep that has this run,
// and leaves the others whole, so that it cannot make a test run what it would not have.
namespace shardsim::sim {

/// Makes the sweep's runs up to the first that fails, and says how to replay that.
[[nodiscard]] Outcome run_sweep(const Sweep& sweep, const std::vector<std::int32_t>& usual_sizes,
                                const std::function<Outcome(const TestRun&)>& run);

/// The numbers of the generated cases to run, of `count`.
[[nodiscard]] Range cases_to_run(std::int64_t count);
[[nodiscard]] std::string replay_line_of_case(std::int64_t number);

/// "no-deadlock fails on 3 ranks under schedule 5:", and then `details`, indented.
[[nodiscard]] std::string describe_failed_run(const std::string& check, const TestRun& run,
                                              const std::string& details);

}  // namespace shardsim::sim
