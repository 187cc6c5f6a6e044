#include "tools/program/program.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <new>
#include <ostream>
#include <sstream>
#include <system_error>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/core/error.h"
#include "shardsim/os/interruption.h"
#include "shardsim/report/document.h"
#include "tools/cli/backend.h"
#include "tools/cli/output_guard.h"
#include "tools/cli/parser.h"

namespace shardsim::cli {
namespace {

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
  return {launch_command(),  run_command(),      plan_command(),
          fuzz_command(),    repro_command(),    train_command(),
          reshard_command(), tune_zch_command(), analyze_command()};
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
