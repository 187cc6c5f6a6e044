#pragma once

#include "shardsim/checks/verdict.h"
#include "tools/cli/command.h"

// Each command has a file of its name, a line here, and a place in `all_commands`, and examples in
// examples.cpp.
namespace shardsim::cli {

[[nodiscard]] inline ExitStatus exit_status_of(sim::Judgement judgement) {
  if (judgement == sim::Judgement::Pass) return ExitStatus::Held;
  return judgement == sim::Judgement::Fail ? ExitStatus::CheckFailed : ExitStatus::Lacking;
}

[[nodiscard]] Command run_command();
[[nodiscard]] Command plan_command();
[[nodiscard]] Command fuzz_command();
[[nodiscard]] Command reshard_command();
[[nodiscard]] Command repro_command();
[[nodiscard]] Command train_command();
[[nodiscard]] Command tune_zch_command();
[[nodiscard]] Command analyze_command();

[[nodiscard]] inline std::vector<Command> all_commands() {
  return {run_command(),   plan_command(),    fuzz_command(),     repro_command(),
          train_command(), reshard_command(), tune_zch_command(), analyze_command()};
}

}  // namespace shardsim::cli
