#pragma once

#include <string>
#include <vector>

#include "shardsim/report/repro_report.h"

namespace shardsim::cli {

/// The folder of bug fixtures that travels with the executable. Throws EnvironmentError without it.
[[nodiscard]] std::string bug_fixtures_folder();

/// The bugs that have a folder under `folder`, by id. Throws InputError for a faulty bug.toml.
[[nodiscard]] std::vector<sim::KnownBug> load_known_bugs(const std::string& folder);

/// Runs the bug's scenario with its fault and without.
[[nodiscard]] sim::Reproduction reproduce(const sim::KnownBug& bug);

}  // namespace shardsim::cli
