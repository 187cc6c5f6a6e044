#include "tools/cli/target_flags.h"

#include <filesystem>

#include "shardsim/core/text.h"
#include "shardsim/os/file_system.h"

namespace shardsim::cli {
namespace {

std::filesystem::path own_program() {
  std::error_code absent;
  return std::filesystem::read_symlink("/proc/self/exe", absent);
}

}  // namespace

std::vector<std::string> python_command(const std::string& module,
                                        const std::vector<std::string>& arguments) {
  namespace fs = std::filesystem;
  std::error_code absent;
  const fs::path prefix = own_program().parent_path().parent_path();
  // Without that folder, the interpreter may still have the package installed.
  std::string path = fs::canonical(prefix / "share/shardsim/python", absent);
  const std::string inherited = environment_value("PYTHONPATH");
  path += (path.empty() || inherited.empty() ? "" : ":") + inherited;
  // A shell stands between, as env would take an interpreter with "=" for a variable.
  std::vector<std::string> words = {
      "env", "PYTHONPATH=" + path,   "/bin/sh",
      "-c",  R"(exec "$0" -m "$@")", environment_value("SHARDSIM_PYTHON", "python3"),
      module};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

Flag target_flag() {
  return file_flag(FileRole::Program, {"--target", "COMMAND",
                                       "Judge another system: torchrec, or a program of your own"});
}

Flag factory_flag() {
  return file_flag(FileRole::Program, {"--factory", "MODULE:FUNCTION",
                                       "Have the target use your own sharders and plan"});
}

Flag target_log_flag() {
  return file_flag(FileRole::Log, {"--target-log", "FILE",
                                   "Append what is said to and by the target to this file"});
}

std::optional<sim::targets::TargetOptions> target_from(const Arguments& arguments) {
  const std::optional<std::string> command = arguments.text("--target");
  for (const std::string flag : {"--factory", "--target-log", "--script", "--avoid-known"}) {
    if (command || !arguments.has(flag)) continue;
    throw InputError(flag + " needs a target", "Add --target torchrec, or --target COMMAND.");
  }
  if (!command) return std::nullopt;
  if (trim_blanks(*command).empty()) {
    throw InputError("--target is empty", "Give torchrec, or a command.");
  }
  for (const std::string flag : {"--backend", "--device", "--inject", "--schedules",
                                 "--schedule-seed", "--save", "--load", "--trace"}) {
    if (!arguments.has(flag)) continue;
    throw InputError(flag + " is for shardsim's own ranks, which do not run with --target",
                     "Leave one of the two out.");
  }
  sim::targets::TargetOptions options{
      .command = {"/bin/sh", "-c", "--", *command},
      .factory = arguments.text("--factory").value_or(""),
      .log_path = arguments.text("--target-log").value_or(""),
      .remedy = "--target takes torchrec, or a command that speaks docs/target-protocol.md."};
  if (*command == "torchrec") {
    options.command = python_command("shardsim.torchrec_target", {own_program()});
    options.remedy =
        "Set SHARDSIM_PYTHON to a Python that has torch, torchrec and fbgemm-gpu (or "
        "fbgemm-gpu-cpu). The extra shardsim[torchrec] installs them, and so does `ci/peers setup` "
        "in a checkout.";
  }
  constexpr std::uint64_t kLongestWait = 1'000'000;
  if (const auto seconds = arguments.number("--timeout", 1, kLongestWait)) {
    options.patience = std::chrono::seconds(*seconds);
  }
  return options;
}

std::vector<std::string> target_words(const Arguments& arguments) {
  std::vector<std::string> words;
  if (!arguments.has("--target")) return words;
  for (const char* flag : {"--target", "--factory", "--timeout"}) {
    if (const auto value = arguments.text(flag)) words.insert(words.end(), {flag, *value});
  }
  return words;
}

}  // namespace shardsim::cli
