#pragma once

#include <string>

namespace shardsim::sim {

/// How a process ended, from the status that `waitpid` gave.
[[nodiscard]] std::string describe_death(int status);

}  // namespace shardsim::sim
