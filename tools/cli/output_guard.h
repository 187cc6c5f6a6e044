#pragma once

#include <string>
#include <vector>

#include "tools/cli/command.h"

// Keeps a command's outputs away from its inputs, from checkpoints and from each other. It goes by
// the FileRole of each flag, so a command needs no code of its own for it.
namespace shardsim::cli {

/// Throws InputError if an output would change a file that another flag names, lies in a
/// checkpoint's folder, or would be read as data by the next run. It runs before every command.
void require_safe_outputs(const Arguments& arguments);

/// The same for data that no flag names, such as a scenario's.
void protect_data(const Arguments& arguments, const std::vector<std::string>& paths);

}  // namespace shardsim::cli
