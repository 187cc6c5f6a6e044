#include "shardsim/os/wait_status.h"

#include <sys/wait.h>

#include <cstring>

namespace shardsim::sim {

std::string describe_death(int status) {
  if (!WIFSIGNALED(status)) {
    return "the process exited with status " + std::to_string(WEXITSTATUS(status));
  }
  return "the process was ended by signal " + std::to_string(WTERMSIG(status)) + " (" +
         ::strsignal(WTERMSIG(status)) + ")";
}

}  // namespace shardsim::sim
