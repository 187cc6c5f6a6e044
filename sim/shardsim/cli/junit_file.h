#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardsim/cli/command.h"
#include "shardsim/io/atomic_file.h"

namespace shardsim::cli {

[[nodiscard]] Flag junit_flag();

/// The file of --junit, if that was given. It is opened at once, so that a bad path costs no run.
class JunitFile {
 public:
  /// Throws InputError if it is one of `inputs`.
  JunitFile(const Arguments& arguments, const std::vector<std::string>& inputs);

  void write(const std::string& document);

 private:
  std::optional<AtomicFile> file_;
};

}  // namespace shardsim::cli
