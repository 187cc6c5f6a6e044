#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

#include "tools/program/program.h"

int main(int argc, char** argv) {
  // A parent may leave it ignored, and then the status of mpirun or of a worker would be lost.
  std::signal(SIGCHLD, SIG_DFL);
  shardsim::cli::report_uncaught_lack_of_memory();
  shardsim::cli::Console console = shardsim::cli::standard_console(argc > 0 ? argv[0] : "shardsim");
  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  return static_cast<int>(shardsim::cli::run_program(words, console));
}
