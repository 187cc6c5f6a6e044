#pragma once

#include <optional>
#include <string>

#include "shardsim/os/atomic_file.h"
#include "tools/cli/command.h"

namespace shardsim::cli {

[[nodiscard]] Flag junit_flag();
[[nodiscard]] Flag html_flag();

/// The file that a flag names, if it was given. It is opened at once, so that a bad path costs no
/// run.
class OutputFile {
 public:
  OutputFile(const Arguments& arguments, const std::string& flag);

  explicit operator bool() const { return file_.has_value(); }
  /// Requires that the flag was given.
  [[nodiscard]] AtomicFile& operator*() { return *file_; }

  /// Makes this the whole file. Without the flag, it does nothing.
  void write(const std::string& document);

 private:
  std::optional<AtomicFile> file_;
};

}  // namespace shardsim::cli
