#pragma once

#include <span>
#include <string>
#include <vector>

#include "tools/cli/command.h"

namespace shardsim::cli {

/// A command line, understood. It asks for help, for the version, or for a command.
struct Invocation {
  std::string help;
  bool wants_version = false;
  const Command* command = nullptr;
  Arguments arguments;
};

/// The words without the arguments of a program that the command runs.
[[nodiscard]] std::span<const std::string> own_words(std::span<const Command> commands,
                                                     std::span<const std::string> words);

/// `words` follow the program's name. Throws InputError if they are no valid command line.
[[nodiscard]] Invocation parse_command_line(std::span<const Command> commands,
                                            const std::vector<std::string>& words);

}  // namespace shardsim::cli
