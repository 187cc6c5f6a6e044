#include "shardsim/cli/backend.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ostream>

#include "shardsim/core/error.h"
#include "shardsim/runner/mpi_job.h"
#include "shardsim/runtime/mpi_launch.h"

namespace shardsim::cli {
namespace {

// mpirun stands between a rank and the terminal, so a rank cannot tell whether there is one.
constexpr const char* kColourVariable = "SHARDSIM_JOB_COLOUR";
constexpr const char* kProgressVariable = "SHARDSIM_JOB_PROGRESS";

bool asks_for_mpi(const Arguments& arguments) { return arguments.text("--backend") == "mpi"; }

MpiOptions mpi_options_from(const Arguments& arguments) {
  constexpr std::uint64_t kMostSeconds = 1'000'000;
  MpiOptions options;
  if (const auto seconds = arguments.number("--timeout", 1, kMostSeconds)) {
    options.timeout = std::chrono::seconds(*seconds);
  }
  return options;
}

std::string text_in(std::FILE& file) {
  std::string text;
  std::rewind(&file);
  for (int next = std::fgetc(&file); next != EOF; next = std::fgetc(&file)) {
    text.push_back(static_cast<char>(next));
  }
  return text;
}

}  // namespace

Flag backend_flag() {
  return {"--backend", "NAME", "What runs the ranks: sim (the default), mpi or nccl"};
}

Flag timeout_flag() {
  return {"--timeout", "SECONDS",
          "With mpi, give a silent rank up after this long; 300 unless given"};
}

std::unique_ptr<sim::MpiJob> join_mpi_job(const Arguments& arguments, Console& console) {
  const MpiOptions options = mpi_options_from(arguments);
  if (!asks_for_mpi(arguments) || !sim::is_under_mpi_launcher()) return nullptr;
  auto job = std::make_unique<sim::MpiJob>(options);
  console.job = job.get();
  console.out_style.colour = std::getenv(kColourVariable) != nullptr;
  console.err_style.colour = false;
  console.shows_progress = job->is_first() && std::getenv(kProgressVariable) != nullptr;
  if (!job->is_first()) {
    console.out.setstate(std::ios::failbit);
    console.err.setstate(std::ios::failbit);
  }
  return job;
}

std::optional<ExitStatus> run_as_mpi_job(const Arguments& arguments, Console& console,
                                         std::int32_t rank_count) {
  if (!asks_for_mpi(arguments)) return std::nullopt;
  if (console.job != nullptr) {
    if (rank_count <= console.job->size()) return std::nullopt;
    throw InputError(fmt::format("a world of {} ranks does not fit a job of {} processes",
                                 rank_count, console.job->size()),
                     "Start more processes, or leave out --world to use them all.");
  }
  require_mpi();
  std::vector<std::string> command = {sim::current_executable()};
  command.insert(command.end(), arguments.words.begin(), arguments.words.end());
  sim::MpiLaunch launch = sim::plan_local_mpi_launch(rank_count, command);
  if (console.out_style.colour) launch.environment.push_back(fmt::format("{}=1", kColourVariable));
  if (console.shows_progress) launch.environment.push_back(fmt::format("{}=1", kProgressVariable));
  // A failed check is no reason for mpirun to add an explanation of its own.
  launch.environment.emplace_back("OMPI_MCA_orte_execute_quiet=1");
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> output(std::tmpfile(), std::fclose);
  if (!output) throw EnvironmentError("no temporary file can be made for the job's output");
  const int status = sim::run_mpi_launch(launch, ::fileno(output.get()));
  const std::string results = text_in(*output);
  if (results.empty() && status != 0 && std::ranges::count(arguments.words, "--json") > 0) {
    throw RankLostError("the job ended before rank 0 gave a result; standard error says why", {0},
                        -1);
  }
  console.out << results;
  const bool is_ours = status <= static_cast<int>(ExitStatus::Lacking);
  return is_ours ? static_cast<ExitStatus>(status) : ExitStatus::CheckFailed;
}

}  // namespace shardsim::cli
