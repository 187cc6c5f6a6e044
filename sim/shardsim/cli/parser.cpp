#include "shardsim/cli/parser.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "shardsim/cli/examples.h"
#include "shardsim/core/error.h"
#include "shardsim/scenario/suggest.h"

namespace shardsim::cli {
namespace {

constexpr const char* kProgramSummary =
    "Runs sharded embeddings on any number of simulated ranks, and proves the run right or shows\n"
    "where it is wrong.";
constexpr const char* kExitStatusHelp =
    "\nExit status: 0 all held, 1 a check failed, 2 bad input, 3 the environment lacks something.";
constexpr const char* kEnvironmentHelp =
    "NO_COLOR=1 turns colour off. SHARDSIM_MEMORY_MIB=N says how much memory may be used.";
constexpr std::size_t kHelpColumn = 28;

bool is_switch(const Flag& flag) { return flag.name.starts_with('-') && flag.value_name.empty(); }

bool names_a_path(const Flag& flag) {
  const std::string& word = flag.name.starts_with('-') ? flag.value_name : flag.name;
  return word == "FILE" || word == "DIR" || word == "SCENARIO" || word == "PATH";
}

void declare_flag(CLI::App& parser, const Flag& flag) {
  if (names_a_path(flag) && flag.role == FileRole::None) {
    throw InvariantError(flag.name + " names a path, so it must be declared with file_flag");
  }
  CLI::Option* option = is_switch(flag)
                            ? parser.add_flag(flag.name, flag.help)->disable_flag_override()
                            : parser.add_option(flag.name, CLI::callback_t(), flag.help);
  // Without a text, CLI11 would list the flag's rules here.
  option->option_text(flag.value_name.empty() ? " " : flag.value_name);
  if (flag.occurs == Occurs::Required) option->required();
  if (flag.occurs == Occurs::Repeated) option->take_all();
  if (flag.occurs == Occurs::Repeated && !flag.name.starts_with('-')) {
    option->expected(1, -1)->allow_extra_args();
  }
  for (const std::string& other : flag.excludes) option->excludes(other);
}

std::string example_line(const Example& example) {
  return "  shardsim " + std::string(example.line) + "\n";
}

void declare_command(CLI::App& program, const Command& command) {
  CLI::App& parser = *program.add_subcommand(command.name, command.summary)->group("Commands");
  for (const Flag& flag : command.flags) declare_flag(parser, flag);
  declare_flag(parser, {"--json", "", "Print one JSON document, for an error too"});
  std::string footer = "Examples:\n";
  for (const Example& example : help_examples()) {
    if (example.command() != command.name) continue;
    footer += "  # " + std::string(example.purpose) + "\n" + example_line(example);
  }
  parser.footer(footer + kExitStatusHelp);
}

void declare_program(CLI::App& program, std::span<const Command> commands) {
  // Words left over get a better message than CLI11's.
  program.allow_extras();
  program.require_subcommand(0, 1);
  program.get_formatter()->column_width(kHelpColumn);
  program.get_formatter()->label("SUBCOMMAND", "COMMAND");
  declare_flag(program,
               {"--version", "", "Print the version, and which of MPI, CUDA and NCCL can be used"});
  program.add_flag("--json")->group("");
  std::string footer = "Examples:\n";
  for (const Command& command : commands) {
    declare_command(program, command);
    const auto first = std::ranges::find(help_examples(), command.name, &Example::command);
    SHARDSIM_ASSERT(first != help_examples().end());
    footer += example_line(*first);
  }
  program.footer(footer +
                 "\n`shardsim COMMAND --help` lists a command's flags, with more examples.\n" +
                 kEnvironmentHelp);
}

std::string help_hint(const Command* command) {
  return "See `shardsim " + (command == nullptr ? "" : command->name + " ") + "--help`.";
}

[[noreturn]] void refuse_word(const std::string& word, const Command* command,
                              std::span<const Command> commands) {
  std::vector<std::string> names = {"--help", "--json"};
  if (command == nullptr) {
    names.emplace_back("--version");
    for (const Command& known : commands) names.push_back(known.name);
  } else {
    for (const Flag& flag : command->flags) {
      if (flag.name.starts_with('-')) names.push_back(flag.name);
    }
  }
  const bool is_flag = word.starts_with('-');
  if (command != nullptr && !is_flag) {
    throw InputError("unexpected argument \"" + word + "\"", help_hint(command));
  }
  const std::string name = word.substr(0, word.find('='));
  const auto nearest = sim::nearest_name(name, std::span<const std::string>(names));
  throw InputError(std::string(is_flag ? "unknown flag" : "unknown command") + " \"" + name + "\"",
                   nearest ? "Did you mean \"" + *nearest + "\"?" : help_hint(command));
}

const Command* chosen_command(const CLI::App& program, std::span<const Command> commands) {
  for (const Command& command : commands) {
    if (program.got_subcommand(command.name)) return &command;
  }
  return nullptr;
}

Arguments given_arguments(const CLI::App& program, const Command& command) {
  const CLI::App& parser = *program.get_subcommand(command.name);
  Arguments arguments;
  for (const Flag& flag : command.flags) {
    for (const std::string& value : parser.get_option(flag.name)->results()) {
      arguments.add(flag.name, value);
      if (flag.role == FileRole::None || value.empty()) continue;
      arguments.files.push_back({flag.name, value, flag.role, flag.replaces});
    }
  }
  if (program.count("--json") + parser.count("--json") > 0) arguments.add("--json", "true");
  return arguments;
}

}  // namespace

Invocation parse_command_line(std::span<const Command> commands,
                              const std::vector<std::string>& words) {
  CLI::App program(kProgramSummary, "shardsim");
  declare_program(program, commands);
  try {
    program.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return {.help = program.help()};
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what(), help_hint(chosen_command(program, commands)));
  }
  if (program.count("--version") > 0) return {.wants_version = true};

  const Command* command = chosen_command(program, commands);
  for (const std::string& word : program.remaining(true)) {
    if (word != "--") refuse_word(word, command, commands);
  }
  if (command == nullptr) throw InputError("no command was given", help_hint(nullptr));
  return {.command = command, .arguments = given_arguments(program, *command)};
}

}  // namespace shardsim::cli
