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
#include "shardsim/report/json.h"
#include "tools/cli/backend.h"
#include "tools/cli/commands.h"
#include "tools/cli/memory_check.h"
#include "tools/cli/output_guard.h"
#include "tools/cli/parser.h"
#include "tools/program/version.h"

namespace shardsim::cli {
namespace {

// Judged from the words alone, because a command line that does not parse needs its document too.
bool asks_for_json(const std::vector<std::string>& words) {
  const auto end_of_flags = std::ranges::find(words, "--");
  return std::find(words.begin(), end_of_flags, "--json") != end_of_flags;
}

ExitStatus dispatch(const std::vector<std::string>& words, Console& console,
                    std::unique_ptr<sim::MpiJob>& job) {
  const std::vector<Command> commands = all_commands();
  Invocation invocation = parse_command_line(commands, words);
  if (invocation.command != nullptr) {
    invocation.arguments.words = words;
    console.command = invocation.command->name;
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
  const bool json = asks_for_json(words);
  if (invocation.wants_version) {
    console.out << (json ? version_json() : version_text());
  } else {
    console.out << (json ? sim::text_json("help", invocation.help) : invocation.help);
  }
  return ExitStatus::Held;
}

void report_error(const sim::ErrorReport& error, bool json, Console& console) {
  sim::Page page(console.err_style);
  page.line({{"error: ", sim::Tone::Bad}, {error.message()}});
  std::istringstream remedy(error.remedy);
  for (std::string line; std::getline(remedy, line);) page.paragraph({}, {line}, 2);
  console.err << page.text();
  if (json) console.out << sim::error_json(error);
}

// Errors that are not about input put their remedy, or their details, on further lines.
sim::ErrorReport split_at_first_line(const std::string& kind, const std::string& message) {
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
  const auto fail = [&](ExitStatus status, const sim::ErrorReport& error) {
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
      return fail(ExitStatus::Lacking, {"environment", "out of memory", memory_remedy(console)});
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
