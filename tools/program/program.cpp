#include "tools/program/program.h"

#include <unistd.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <new>
#include <ostream>
#include <span>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/core/error.h"
#include "shardsim/os/interruption.h"
#include "shardsim/report/document.h"
#include "shardsim/scenario/suggest.h"
#include "tools/cli/backend.h"
#include "tools/cli/command.h"
#include "tools/cli/output_guard.h"

namespace shardsim::cli {
namespace {

/// A command line, understood. It asks for help, for the version, or for a command.
struct Invocation {
  std::string help;
  bool wants_version = false;
  const Command* command = nullptr;
  Arguments arguments;
};

constexpr const char* kProgramSummary =
    "Runs sharded embeddings on any number of simulated ranks, and proves the run right or shows\n"
    "where it is wrong.";
constexpr const char* kExitStatusHelp =
    "\nExit status: 0 PASS, 1 FAIL, 2 bad input, 3 UNCHECKED or the environment lacks something.";
constexpr const char* kEnvironmentHelp =
    "NO_COLOR=1 turns colour off. SHARDSIM_MEMORY_MIB=N says how much memory may be used.";
constexpr std::size_t kHelpColumn = 28;

bool is_flag_word(const std::string& word) { return word.size() > 1 && word[0] == '-'; }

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
  if (flag.occurs == Occurs::Required || flag.occurs == Occurs::AtLeastOnce) option->required();
  if (flag.occurs == Occurs::Repeated || flag.occurs == Occurs::AtLeastOnce) {
    option->take_all();
    if (!flag.name.starts_with('-')) option->expected(1, -1)->allow_extra_args();
  }
  for (const std::string& other : flag.excludes) option->excludes(other);
}

std::string example_line(const Example& example) { return "  shardsim " + example.line + "\n"; }

void declare_command(CLI::App& program, const Command& command) {
  CLI::App& parser = *program.add_subcommand(command.name, command.summary)->group("Commands");
  for (const Flag& flag : command.flags) declare_flag(parser, flag);
  declare_flag(parser, {"--json", "", "Print one JSON document, for an error too"});
  std::string footer = "Examples:\n";
  for (const Example& example : command.examples) {
    footer += "  # " + example.purpose + "\n" + example_line(example);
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
    SHARDSIM_ASSERT(!command.examples.empty());
    footer += example_line(command.examples.front());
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

// A shell expands `--data *.csv` to several words, and each is given its own flag here. If nothing
// else is the scenario, the last of them is, as in `run --data a.csv model.toml`.
std::vector<std::string> with_data_flag_repeated(std::vector<std::string> words,
                                                 std::span<const Command> commands) {
  const auto name = std::ranges::find_if_not(words, is_flag_word);
  if (name == words.end()) return words;
  const auto command = std::ranges::find(commands, *name, &Command::name);
  if (command == commands.end()) return words;
  std::vector<std::pair<std::string*, const Flag*>> further;
  const Flag* last = nullptr;
  bool has_positional = false;
  for (auto word = name + 1; word < words.end(); ++word) {
    if (*word == "--") {
      has_positional = has_positional || word + 1 < words.end();
      break;
    }
    if (is_flag_word(*word)) {
      const auto flag = std::ranges::find(command->flags, *word, &Flag::name);
      last = flag == command->flags.end() ? nullptr : &*flag;
      if (last != nullptr && !is_switch(*last) && word + 1 < words.end()) ++word;
    } else if (last != nullptr && last->role == FileRole::Data) {
      further.emplace_back(&*word, last);
    } else {
      has_positional = true;
    }
  }
  if (!has_positional && !further.empty()) further.pop_back();
  for (const auto& [word, flag] : further) {
    if (!word->empty()) *word = flag->name + "=" + *word;
  }
  return words;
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

/// The words without the arguments of a program that the command runs.
std::span<const std::string> own_words(std::span<const Command> commands,
                                       std::span<const std::string> words) {
  const auto name = std::ranges::find_if_not(words, is_flag_word);
  const auto command =
      name == words.end() ? commands.end() : std::ranges::find(commands, *name, &Command::name);
  if (command == commands.end() || !command->runs_a_program) return words;
  for (auto word = name + 1; word < words.end(); ++word) {
    if (!is_flag_word(*word)) return {words.begin(), word + 1};
    const auto flag = std::ranges::find(command->flags, *word, &Flag::name);
    if (flag != command->flags.end() && !is_switch(*flag) && word + 1 < words.end()) ++word;
  }
  return words;
}

/// `words` follow the program's name. Throws InputError if they are no valid command line.
Invocation parse_command_line(std::span<const Command> commands,
                              const std::vector<std::string>& all_words) {
  const std::span<const std::string> own = own_words(commands, all_words);
  const std::vector<std::string> words(own.begin(), own.end());
  CLI::App program(kProgramSummary, "shardsim");
  declare_program(program, commands);
  try {
    const std::vector<std::string> spelled = with_data_flag_repeated(words, commands);
    program.parse(std::vector<std::string>(spelled.rbegin(), spelled.rend()));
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
  Arguments arguments = given_arguments(program, *command);
  for (const std::string& word : std::span(all_words).subspan(own.size())) {
    arguments.add("ARGS", word);
    const std::string value = word.substr(is_flag_word(word) ? word.find('=') + 1 : 0);
    if (std::error_code absent; std::filesystem::is_regular_file(value, absent)) {
      arguments.files.push_back({"ARGS", value, FileRole::Input});
    }
  }
  return {.command = command, .arguments = std::move(arguments)};
}

/// Why a command gave no result.
struct ErrorReport {
  std::string kind;  ///< "input", "environment", "rank_lost" or "internal".
  std::string cause;
  std::string remedy;
  SourceLocation location;

  /// "file:line: cause".
  [[nodiscard]] std::string message() const { return InputError(cause, "", location).what(); }
};

Json error_json(const ErrorReport& error) {
  const SourceLocation& location = error.location;
  return sim::json_document(false, {{"error",
                                     {{"kind", error.kind},
                                      {"message", error.message()},
                                      {"file", text_or_null(location.file)},
                                      {"line", location.line > 0 ? Json(location.line) : Json()},
                                      {"cause", error.cause},
                                      {"remedy", text_or_null(error.remedy)}}}});
}

std::vector<Command> all_commands() {
  return {launch_command(),   explain_command(), run_command(),   plan_command(),
          fuzz_command(),     repro_command(),   train_command(), reshard_command(),
          tune_zch_command(), analyze_command()};
}

// Judged from the words alone, because a command line that does not parse needs its document too.
bool asks_for_json(const std::vector<std::string>& all_words) {
  const std::span<const std::string> words = own_words(all_commands(), all_words);
  const auto end_of_flags = std::ranges::find(words, "--");
  return std::find(words.begin(), end_of_flags, "--json") != end_of_flags;
}

ExitStatus dispatch(const std::vector<std::string>& words, Console& console,
                    std::unique_ptr<sim::MpiJob>& job) {
  const std::vector<Command> commands = all_commands();
  Invocation invocation = parse_command_line(commands, words);
  if (invocation.command != nullptr) {
    invocation.arguments.words = words;
    console.memory_remedy = invocation.command->memory_remedy;
    job = join_mpi_job(invocation.arguments, console);
    // After joining, so that the job's own handler stays in charge of SIGTERM.
    end_cleanly_on_signals();
    try {
      require_safe_outputs(invocation.arguments);
      return invocation.command->execute(invocation.arguments, console);
    } catch (const std::exception& error) {
      if (job) job->fail(error);
      throw;
    }
  }
  if (!asks_for_json(words)) {
    console.out << (invocation.wants_version ? version_text() : invocation.help);
  } else if (invocation.wants_version) {
    console.out << json_line(version_json()) + "\n";
  } else {
    console.out << json_line(sim::json_document(true, {{"help", invocation.help}})) + "\n";
  }
  return ExitStatus::Held;
}

void report_error(const ErrorReport& error, bool json, Console& console) {
  sim::Page page(console.err_style);
  page.line({{"error: ", sim::Tone::Bad}, {error.message()}});
  std::istringstream remedy(error.remedy);
  for (std::string line; std::getline(remedy, line);) page.paragraph({}, {line}, 2);
  console.err << page.text();
  if (json) console.out << json_line(error_json(error)) + "\n";
}

// Errors that are not about input put their remedy, or their details, on further lines.
ErrorReport split_at_first_line(const std::string& kind, const std::string& message) {
  const std::size_t end = std::min(message.find('\n'), message.size());
  const std::size_t rest = std::min(message.find_first_not_of("\n ", end), message.size());
  return {kind, message.substr(0, end), message.substr(rest)};
}

// A thread that cannot be started has found no room for its stack.
bool is_lack_of_memory(const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         (system != nullptr && (system->code() == std::errc::resource_unavailable_try_again ||
                                system->code() == std::errc::not_enough_memory));
}

ExitStatus dispatch_and_report(const std::vector<std::string>& words, Console& console,
                               std::unique_ptr<sim::MpiJob>& job) {
  const auto fail = [&](ExitStatus status, const ErrorReport& error) {
    report_error(error, asks_for_json(words), console);
    return status;
  };
  try {
    return dispatch(words, console, job);
  } catch (const InputError& error) {
    return fail(ExitStatus::BadInput, {"input", error.cause(), error.remedy(), error.location()});
  } catch (const EnvironmentError& error) {
    return fail(ExitStatus::Lacking, split_at_first_line("environment", error.what()));
  } catch (const RankLostError& error) {
    return fail(ExitStatus::CheckFailed, split_at_first_line("rank_lost", error.what()));
  } catch (const std::exception& error) {
    if (is_lack_of_memory(error)) {
      return fail(ExitStatus::Lacking, {"environment", "out of memory", console.memory_remedy});
    }
    return fail(ExitStatus::CheckFailed,
                {"internal", error.what(), "This is a bug in shardsim, not in your input."});
  }
}

}  // namespace

void report_uncaught_lack_of_memory() {
  static const std::terminate_handler usual = std::get_terminate();
  std::set_terminate([] {
    try {
      if (std::current_exception()) throw;
    } catch (const std::exception& error) {
      if (!is_lack_of_memory(error)) usual();
      std::fputs("error: out of memory\n  Use fewer ranks or smaller batches.\n", stderr);
      ::_exit(static_cast<int>(ExitStatus::Lacking));
    } catch (...) {
      usual();
    }
    usual();
  });
}

ExitStatus run_program(const std::vector<std::string>& words, Console& console) {
  // Leaving a job can abort it, so that comes after everything has been said.
  std::unique_ptr<sim::MpiJob> job;
  const ExitStatus status = dispatch_and_report(words, console, job);
  if (job && !job->is_first()) return ExitStatus::Held;
  if (console.out.flush()) return status;
  report_error({"environment", "standard output cannot be written",
                "Make room where it goes, or send it elsewhere."},
               false, console);
  return ExitStatus::Lacking;
}

}  // namespace shardsim::cli
