#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/os/json_values.h"
#include "shardsim/verify/run.h"
#include "shardsim/verify/targets/process.h"
#include "tools/launch/world_parity.h"

namespace shardsim::cli {

/// A user's script, and how to run it.
struct UserProgram {
  std::string script;
  bool is_module = false;
  std::vector<std::string> arguments;
  bool spawns = false;
  std::optional<std::int32_t> ranks_per_host;
  std::string plan_for;  ///< Empty: for the device that the script asks for.
  std::uint64_t seed = 0;
  std::uint64_t timeout_seconds = 120;
};

struct LaunchedRun {
  sim::RunResult result;
  Records records;
};

/// One interpreter that has imported torch and the script's packages, and forks the ranks of each
/// run. It is python/shardsim/torch/server.py.
class ForkServer {
 public:
  /// Throws EnvironmentError if there is no such Python or no torch in it.
  explicit ForkServer(UserProgram program);

  /// Then what it prints may differ between any two runs.
  [[nodiscard]] bool reads_a_clock() const { return reads_a_clock_; }

  /// Runs the script, judges it, and ends all its processes. A script that spawns its own ranks
  /// ignores `world_size`. `heartbeat` is called a few times a second.
  [[nodiscard]] LaunchedRun run(std::int32_t world_size, std::uint64_t schedule_seed,
                                bool records_timeline, const std::function<void()>& heartbeat);

 private:
  Json ask(const Json& request);

  UserProgram program_;
  std::optional<sim::targets::LineProcess> process_;
  std::string torch_version_;
  bool reads_a_clock_ = false;
};

/// Throws EnvironmentError, with advice, for a world that is sure not to fit.
void require_memory_for_processes(std::int32_t world_size);

}  // namespace shardsim::cli
