#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/backend/backend.h"
#include "shardsim/scenario/scenario.h"
#include "tools/cli/command.h"

// The flags that choose and change a scenario, which several commands share.
namespace shardsim::cli {

[[nodiscard]] Flag scenario_flag();  ///< SCENARIO.
[[nodiscard]] Flag set_flag();       ///< --set.
[[nodiscard]] Flag data_flag();      ///< --data.
[[nodiscard]] Flag device_flag();    ///< --device.

/// Throws InputError for an unknown --device.
[[nodiscard]] sim::ComputeDevice device_from(const Arguments& arguments);

/// SCENARIO, with --set and then --steps, --seed and --data, where the command has them. Within a
/// job and without --world, its world is the job.
[[nodiscard]] sim::Scenario scenario_from(const Arguments& arguments, const Console& console);

/// A sentence for each thing that the import of the model assumed or dropped.
[[nodiscard]] std::vector<std::string> import_notes_of(const sim::Scenario& scenario);

/// Keeps standard input if the data is that, and throws InputError for any other pipe. `reader`
/// completes "... reads its data several times".
void make_data_rereadable(const sim::Scenario& scenario, const std::string& reader,
                          const Console& console);

/// Reads "4", "1..8", "2,3,16" or a mix, in the order given and without repeats.
[[nodiscard]] std::vector<std::int32_t> parse_world_sizes(std::string_view text);

/// The sizes of --world, or else the scenario's own. Throws unless each of them passes preflight.
[[nodiscard]] std::vector<std::int32_t> preflight_worlds(const Arguments& arguments,
                                                         const sim::Scenario& scenario);

/// The same sizes, for `run`: each must also fit in memory.
[[nodiscard]] std::vector<std::int32_t> worlds_to_run(const Arguments& arguments,
                                                      const sim::Scenario& scenario,
                                                      Console& console);

/// Throws EnvironmentError if this machine or this build lacks the --backend or the --device.
void require_implementation(const Arguments& arguments);

}  // namespace shardsim::cli
