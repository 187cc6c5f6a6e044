#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardsim/report/document.h"
#include "tools/cli/command.h"

// What `run` and `launch` ask of one world size beyond the checks of a single run.
namespace shardsim::cli {

struct Demands {
  std::uint64_t first_schedule_seed = 0;
  std::int64_t schedule_count = 1;
  std::vector<std::string> required_checks;
  bool warnings_as_errors = false;
};

/// From --schedules, --schedule-seed, --require, which may name `checks`, and --warnings-as-errors.
[[nodiscard]] Demands demands_from(const Arguments& arguments,
                                   const std::vector<std::string>& checks);

/// Throws InputError if `flag` is given for a sweep.
void require_one_world(const Arguments& arguments, const std::string& flag,
                       std::size_t world_count);

/// Those of the flags that were given, for a replay command.
[[nodiscard]] std::vector<std::string> repeated_flags(const Arguments& arguments,
                                                      const std::vector<std::string>& with_values,
                                                      const std::vector<std::string>& switches);

/// Runs the scenario under the given schedule seed.
using ScheduleRunner = std::function<sim::RunResult(std::uint64_t)>;

/// How the results of two schedules differ. Empty if they do not.
using Difference = std::function<std::string(const sim::RunResult&, const sim::RunResult&)>;
[[nodiscard]] std::string digest_difference(const sim::RunResult& first,
                                            const sim::RunResult& next);

/// Runs consecutive schedule seeds until one fails or gives another result than the first, and then
/// holds the result to the demands. `replay` gets the flags that choose the schedule.
[[nodiscard]] sim::WorldReport run_world(const ScheduleRunner& run, const Demands& demands,
                                         std::vector<std::string> replay,
                                         const Difference& difference = digest_difference);

/// The worlds whose timelines a page shows: the first to fail each check, up to a few, or if none
/// fails the one that the terminal maps. Adding a world never brings an earlier one back in.
[[nodiscard]] std::vector<const sim::WorldReport*> worlds_with_captures(
    const sim::RunReport& report);
/// Frees the captures of the others, so that a sweep's memory does not grow with them.
void drop_unshown_captures(sim::RunReport& report);

}  // namespace shardsim::cli
