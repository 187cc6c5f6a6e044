#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardsim/verify/targets/target.h"
#include "tools/cli/command.h"

// The flags by which `run` and `fuzz` judge an outside program.
namespace shardsim::cli {

/// Runs a module of our Python package with $SHARDSIM_PYTHON.
[[nodiscard]] std::vector<std::string> python_command(
    const std::string& module, const std::vector<std::string>& arguments = {});

[[nodiscard]] Flag target_flag();
[[nodiscard]] Flag factory_flag();
[[nodiscard]] Flag target_log_flag();

/// Nothing without --target. Throws InputError for a flag that needs one, or that is only for the
/// library's own ranks.
[[nodiscard]] std::optional<sim::targets::TargetOptions> target_from(const Arguments& arguments);

/// What a replay command needs in order to reach the same target.
[[nodiscard]] std::vector<std::string> target_words(const Arguments& arguments);

}  // namespace shardsim::cli
