#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/checks/verdict.h"

// A command describes its flags in a table and gets their values as text, so only program.cpp has
// to compile CLI11.
namespace shardsim::cli {

struct Console;

enum class ExitStatus : std::uint8_t { Held = 0, CheckFailed = 1, BadInput = 2, Lacking = 3 };

[[nodiscard]] ExitStatus exit_status_of(sim::Judgement judgement);

enum class Occurs : std::uint8_t { Optional, Required, Repeated, AtLeastOnce };

/// What a command does with the file that a flag names. output_guard.h goes by it, and the parser
/// accepts no FILE, DIR or SCENARIO without one.
enum class FileRole : std::uint8_t {
  None,
  Input,
  Data,     ///< A data file, a folder or a glob of them, or "-".
  Program,  ///< A shell command or a Python module, whose files are inputs.
  LoadedCheckpoint,
  Output,        ///< A file that is replaced.
  Log,           ///< A file that is appended to.
  OutputFolder,  ///< Gets files under new names, but for those of Flag::replaces.
  SavedCheckpoint,
};

struct Flag {
  std::string name;        ///< "--world", or in capitals for a positional argument.
  std::string value_name;  ///< "N"; empty for a switch or a positional argument.
  std::string help;
  Occurs occurs = Occurs::Optional;
  std::vector<std::string> excludes;  ///< Flags that come earlier in the table.
  FileRole role = FileRole::None;
  std::vector<std::string> replaces;  ///< Of a folder: how the paths of the replaced files start.
};

[[nodiscard]] Flag file_flag(FileRole role, Flag flag);

/// The value of a flag that has a role.
struct NamedFile {
  std::string flag;
  std::string path;
  FileRole role = FileRole::None;
  std::vector<std::string> replaces;
};

/// What the user gave, by the name of the flag.
class Arguments {
 public:
  /// The whole command line, without the program.
  std::vector<std::string> words;
  std::vector<NamedFile> files;

  void add(const std::string& flag, std::string value);

  [[nodiscard]] bool has(std::string_view flag) const;
  [[nodiscard]] std::vector<std::string> all(std::string_view flag) const;
  [[nodiscard]] std::optional<std::string> text(std::string_view flag) const;
  /// Throws InputError unless the value is a whole number from `least` to `most`.
  [[nodiscard]] std::optional<std::uint64_t> number(std::string_view flag, std::uint64_t least,
                                                    std::uint64_t most) const;

 private:
  std::map<std::string, std::vector<std::string>, std::less<>> values_;
};

/// A test runs the examples of all commands in order, in a folder that has only model.toml and
/// ratings.csv.
struct Example {
  std::string purpose;
  std::string line;  ///< What follows "shardsim", as a shell reads it.
};

inline constexpr const char* kUsualMemoryRemedy = "Free some memory, or use a larger machine.";

struct Command {
  std::string name;
  std::string summary;
  std::vector<Flag> flags;        ///< Every command also takes --json and --help.
  std::vector<Example> examples;  ///< At least one. The program's own help shows the first.
  std::string memory_remedy = kUsualMemoryRemedy;  ///< What to change when it runs out of memory.
  /// The words after its positional argument are that program's, and are given as "ARGS".
  bool runs_a_program = false;
  /// Writes to `out` only once nothing more can throw, so that --json gives a single document.
  ExitStatus (*execute)(const Arguments& arguments, Console& console) = nullptr;
};

// Each is defined in the folder of its name, and listed in program/program.cpp.
[[nodiscard]] Command launch_command();
[[nodiscard]] Command explain_command();
[[nodiscard]] Command run_command();
[[nodiscard]] Command plan_command();
[[nodiscard]] Command fuzz_command();
[[nodiscard]] Command reshard_command();
[[nodiscard]] Command repro_command();
[[nodiscard]] Command train_command();
[[nodiscard]] Command tune_zch_command();
[[nodiscard]] Command analyze_command();

/// Throws InputError, naming `flag`, unless `text` is a whole number from `least` to `most`.
[[nodiscard]] std::uint64_t parse_number(std::string_view flag, std::string_view text,
                                         std::uint64_t least, std::uint64_t most);

/// The parts between commas, empty ones too.
[[nodiscard]] std::vector<std::string> comma_separated(std::string_view text);

/// Throws InputError, with the nearest choice, unless `value` is one of `choices`.
void require_choice(std::string_view noun, const std::string& value,
                    const std::vector<std::string>& choices);

}  // namespace shardsim::cli
