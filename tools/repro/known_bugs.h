#pragma once

#include <string>
#include <vector>

#include "shardsim/backend/backend.h"
#include "tools/cli/console.h"
#include "tools/repro/repro_report.h"

namespace shardsim::cli {

/// A folder of the fixtures that travel with the executable. Throws EnvironmentError without it.
[[nodiscard]] std::string fixtures_folder(const std::string& name);
/// The bugs of scenarios, and then the programs.
[[nodiscard]] std::vector<sim::KnownBug> all_known_bugs();

/// The bugs that have a folder under `folder`, by id. Throws InputError for a faulty bug.toml.
[[nodiscard]] std::vector<sim::KnownBug> load_known_bugs(const std::string& folder);

/// Throws InputError unless --inject takes this id. For another known bug it says what to do
/// instead.
void require_injectable(const std::string& id);

/// Runs the bug's scenario with its fault and without, and its near miss. The analyzer has no
/// kernels, so its bugs ignore the device.
[[nodiscard]] sim::Reproduction reproduce(const sim::KnownBug& bug,
                                          sim::ComputeDevice device = sim::ComputeDevice::Cpu);

/// Launches the program in its faulty and its fixed form, or says what that needs.
[[nodiscard]] sim::Reproduction reproduce_program(const sim::KnownBug& bug, Console& console);

}  // namespace shardsim::cli
