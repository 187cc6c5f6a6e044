#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/report/run_report.h"

// What `run` asks of one world size beyond the checks of a single run.
namespace shardsim::cli {

struct Demands {
  std::uint64_t first_schedule_seed = 0;
  std::int64_t schedule_count = 1;
  std::vector<std::string> required_checks;
  bool warnings_as_errors = false;
};

/// Runs the scenario under the given schedule seed.
using ScheduleRunner = std::function<sim::RunResult(std::uint64_t)>;

/// Runs consecutive schedule seeds until one fails or gives another digest than the first, and then
/// holds the result to the demands. `replay` gets the flags that choose the schedule.
[[nodiscard]] sim::WorldReport run_world(const ScheduleRunner& run, const Demands& demands,
                                         std::vector<std::string> replay);

}  // namespace shardsim::cli
