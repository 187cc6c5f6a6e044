#pragma once

#include <string>
#include <vector>

#include "shardsim/cli/command.h"
#include "shardsim/cli/console.h"

namespace shardsim::cli {

/// The whole program, given the words after its name. Every error becomes a message and a status.
[[nodiscard]] ExitStatus run_program(const std::vector<std::string>& words, Console& console);

}  // namespace shardsim::cli
