#include "shardsim/cli/program.h"

#include <algorithm>
#include <new>
#include <ostream>
#include <sstream>

#include "shardsim/cli/backend.h"
#include "shardsim/cli/commands.h"
#include "shardsim/cli/parser.h"
#include "shardsim/core/error.h"
#include "shardsim/report/json.h"
#include "shardsim/runner/mpi_job.h"

namespace shardsim::cli {
namespace {

// Judged from the words alone, because a command line that does not parse needs its document too.
bool asks_for_json(const std::vector<std::string>& words) {
  const auto end_of_flags = std::ranges::find(words, "--");
  return std::find(words.begin(), end_of_flags, "--json") != end_of_flags;
}

ExitStatus dispatch(const std::vector<std::string>& words, Console& console,
                    std::unique_ptr<sim::MpiJob>& job) {
  const std::vector<Command> commands = {run_command(),      plan_command(),   fuzz_command(),
                                         repro_command(),    train_command(),  reshard_command(),
                                         tune_zch_command(), analyze_command()};
  Invocation invocation = parse_command_line(commands, words);
  if (invocation.command != nullptr) {
    invocation.arguments.words = words;
    job = join_mpi_job(invocation.arguments, console);
    try {
      return invocation.command->execute(invocation.arguments, console);
    } catch (const std::exception& error) {
      if (job) job->fail(error);
      throw;
    }
  }
  const bool json = asks_for_json(words);
  if (invocation.wants_version) {
    console.out << (json ? sim::text_json("version", SHARDSIM_VERSION)
                         : "shardsim " SHARDSIM_VERSION "\n");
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
  } catch (const std::bad_alloc&) {
    return fail(ExitStatus::Lacking, {"environment", "out of memory",
                                      "Use fewer ranks or smaller batches, or --metadata-only."});
  } catch (const std::exception& error) {
    return fail(ExitStatus::CheckFailed,
                {"internal", error.what(), "This is a bug in shardsim, not in your input."});
  }
}

}  // namespace

ExitStatus run_program(const std::vector<std::string>& words, Console& console) {
  // Leaving a job can abort it, so that comes after everything has been said.
  std::unique_ptr<sim::MpiJob> job;
  const ExitStatus status = dispatch_and_report(words, console, job);
  if (job && !job->is_first()) return ExitStatus::Held;
  if (console.out.flush()) return status;
  report_error({"environment", "standard output cannot be written"}, false, console);
  return ExitStatus::Lacking;
}

}  // namespace shardsim::cli
