#pragma once

#include <span>
#include <string_view>

namespace shardsim::cli {

struct Example {
  std::string_view purpose;
  std::string_view line;  ///< What follows "shardsim", as a shell reads it.

  [[nodiscard]] std::string_view command() const { return line.substr(0, line.find(' ')); }
};

/// The examples of --help. The program's own help shows the first of each command.
[[nodiscard]] std::span<const Example> help_examples();

}  // namespace shardsim::cli
