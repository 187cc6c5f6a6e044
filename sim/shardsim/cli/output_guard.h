#pragma once

#include <string>

#include "shardsim/cli/command.h"

// Keeps a command's outputs away from its inputs, from checkpoints and from each other. It goes by
// the FileRole of each flag, so a command needs no code of its own for it.
namespace shardsim::cli {

/// Throws InputError if an output would change a file that another flag names, or lies in a
/// checkpoint's folder. It runs before every command.
void require_safe_outputs(const Arguments& arguments);

/// The same for an input that no flag names, such as a scenario's data file.
void protect_input(const Arguments& arguments, const std::string& input);

}  // namespace shardsim::cli
