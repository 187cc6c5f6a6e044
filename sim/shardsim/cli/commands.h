#pragma once

#include "shardsim/cli/command.h"

// Each command has a file of its name, a line here, and a place in program.cpp's list.
namespace shardsim::cli {

[[nodiscard]] Command run_command();
[[nodiscard]] Command plan_command();
[[nodiscard]] Command fuzz_command();
[[nodiscard]] Command reshard_command();
[[nodiscard]] Command repro_command();
[[nodiscard]] Command train_command();
[[nodiscard]] Command tune_zch_command();
[[nodiscard]] Command analyze_command();

}  // namespace shardsim::cli
