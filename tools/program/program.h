#pragma once

#include <string>
#include <vector>

#include "tools/cli/command.h"
#include "tools/cli/console.h"

namespace shardsim::cli {

/// What --version prints: the release, and what of MPI, CUDA, NCCL, SIMD and Arrow can be used
/// here.
[[nodiscard]] std::string version_text();
[[nodiscard]] Json version_json();

/// Makes an allocation that fails in a destructor or a thread, where nothing can catch it, end the
/// process with a message and a status instead of an abort.
void report_uncaught_lack_of_memory();

/// The whole program, given the words after its name. Every error becomes a message and a status.
[[nodiscard]] ExitStatus run_program(const std::vector<std::string>& words, Console& console);

}  // namespace shardsim::cli
