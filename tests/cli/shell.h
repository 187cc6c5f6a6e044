#pragma once

#include <sys/wait.h>

#include "shardsim/core/text.h"
#include "tests/cli/harness.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {

/// Runs a line of bash in `folder`, with the real program on its path.
inline Outcome run_in_shell(const ScratchFolder& folder, const std::string& line) {
  const std::string programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  folder.write("script", line);
  const std::vector<std::string> arguments = {
      "-c", R"(cd "$0" && PATH=$1:$PATH bash script >out 2>err)", folder.path(), programs};
  const int status = std::system(shardsim::shell_command("sh", arguments).c_str());
  return {WEXITSTATUS(status), contents_of(folder.path("out")), contents_of(folder.path("err"))};
}

}  // namespace shardsim::test
