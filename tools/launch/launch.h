#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/report/document.h"
#include "tools/cli/console.h"
#include "tools/cli/world_run.h"
#include "tools/launch/fork_server.h"

namespace shardsim::cli {

struct LaunchOptions {
  UserProgram program;
  std::vector<std::int32_t> world_sizes;  ///< Any one, for a script that spawns its own ranks.
  Demands demands;
  bool checks_parity = false;
  bool records_timeline = false;
  std::vector<std::string> replayed_flags;  ///< Those that decide the outcome, but for the world.
};

/// Runs the program on each world size. Throws EnvironmentError without torch.
[[nodiscard]] sim::RunReport launch(const LaunchOptions& options, Console& console);

}  // namespace shardsim::cli
