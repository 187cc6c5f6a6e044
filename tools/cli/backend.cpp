#include "tools/cli/backend.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ostream>
#include <random>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/backend/mpi_launch.h"
#include "shardsim/checkpoint/checkpoint_writer.h"
#include "shardsim/comm/nccl_session.h"
#include "shardsim/core/error.h"
#include "shardsim/kernels/gpu_sum.h"
#include "shardsim/os/atomic_file.h"
#include "shardsim/os/descriptor.h"
#include "shardsim/os/interruption.h"
#include "shardsim/os/spool.h"
#include "shardsim/readers/data_files.h"
#include "tools/cli/scenario_flags.h"

namespace shardsim::cli {
namespace {

// mpirun stands between a rank and the terminal, so a rank cannot tell whether there is one.
constexpr const char* kColourVariable = "SHARDSIM_JOB_COLOUR";
constexpr const char* kProgressVariable = "SHARDSIM_JOB_PROGRESS";
constexpr const char* kOwnerVariable = "SHARDSIM_JOB_OWNER";
// Names a file in which each rank marks that it has started, and rank 0 that all have joined.
// mpirun's status does not tell a job that never started from one that failed.
constexpr const char* kStartVariable = "SHARDSIM_JOB_START";
constexpr char kStarted = 's';
constexpr char kJoined = 'j';
// Names the file that is the starter's standard input. mpirun would give it to rank 0 alone.
constexpr const char* kInputVariable = "SHARDSIM_JOB_INPUT";

bool asks_for_nccl(const Arguments& arguments) { return arguments.text("--backend") == "nccl"; }

// It opens no GPU, since every rank would then hold memory on the first.
void require_nccl_on(sim::ComputeDevice device) {
  constexpr const char* kWithoutNccl =
      "Leave out --device, or use --backend mpi for processes without GPUs.";
  if (device == sim::ComputeDevice::Cpu) throw InputError("NCCL needs --device cuda", kWithoutNccl);
  require_mpi();
  if (device == sim::ComputeDevice::CudaEmu) {
    if (require_nccl().is_stand_in) return;
    throw InputError("NCCL cannot reach an emulated GPU", kWithoutNccl);
  }
  if (const std::optional<std::string> reason = why_no_cuda()) {
    throw EnvironmentError(
        fmt::format("--backend nccl needs a GPU for each rank, but {}\n  without GPUs, use "
                    "--backend mpi, or --backend sim --device cuda-emu",
                    *reason));
  }
  static_cast<void>(cuda_adder());
  require_nccl();
}

MpiOptions mpi_options_from(const Arguments& arguments) {
  constexpr std::uint64_t kMostSeconds = 1'000'000;
  MpiOptions options;
  if (const auto seconds = arguments.number("--timeout", 1, kMostSeconds)) {
    options.timeout = std::chrono::seconds(*seconds);
  }
  return options;
}

std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_in_memory() {
  std::FILE* const file = ::fdopen(::memfd_create("job", MFD_CLOEXEC), "r+");
  if (file == nullptr) throw EnvironmentError("no temporary file can be made for the job's output");
  return {file, std::fclose};
}

std::string text_in(std::FILE& file) {
  std::string text;
  if (std::fseek(&file, 0, SEEK_SET) != 0) return text;
  for (int next = std::fgetc(&file); next != EOF; next = std::fgetc(&file)) {
    text.push_back(static_cast<char>(next));
  }
  return text;
}

// The file stays open, so that the rank holds a lock on it for as long as it lives.
void mark_start(char stage) {
  const char* const path = std::getenv(kStartVariable);
  if (path == nullptr) return;
  static const Descriptor marks(::open(path, O_WRONLY | O_APPEND | O_CLOEXEC));
  ::flock(marks.get(), LOCK_SH);
  write_all(marks.get(), {&stage, 1});
}

bool has_joined(std::FILE& marks) { return text_in(marks).find(kJoined) != std::string::npos; }

// Open MPI's mpirun can deadlock on its way out if a rank died, as ranks do when another fails or
// on Ctrl-C. So it gets about five seconds to exit after the last of them.
std::function<bool()> outlives_its_ranks(std::FILE& marks) {
  return [&marks, polls_left = 500]() mutable {
    if (text_in(marks).empty() || ::flock(::fileno(&marks), LOCK_EX | LOCK_NB) != 0) return false;
    ::flock(::fileno(&marks), LOCK_UN);
    if (--polls_left == 0) write_all(STDERR_FILENO, "mpirun hung after its ranks had ended\n");
    return polls_left <= 0;
  };
}

// mpirun kills ranks before they can remove their unfinished files, so that is done here.
int launch_and_clean_up(const Arguments& arguments, sim::MpiLaunch launch, std::FILE& output,
                        std::FILE& marks) {
  const io::SaveDirectory saves(local_file_system(), arguments.text("--save").value_or(""));
  if (const auto directory = arguments.text("--save")) saves.files().make_directory(*directory);
  const std::int64_t first_save = arguments.has("--save") ? saves.next_generation() : 0;
  const Workspace analysis{.directory = arguments.text("--out").value_or(""),
                           .owner = owner_of_temporary_files()};
  launch.environment.push_back(fmt::format("{}={}", kOwnerVariable, analysis.owner));

  const SignalHold hold;
  const int status =
      sim::run_mpi_launch(launch, ::fileno(&output), STDERR_FILENO, outlives_its_ranks(marks));
  if (arguments.has("--save")) saves.remove_leftovers(first_save);
  if (arguments.has("--out")) remove_leftovers(analysis);
  return status;
}

}  // namespace

// Processes on several hosts may share a folder, so their numbers would not do.
std::string owner_of_temporary_files() {
  return fmt::format("{}{:08x}", environment_value(kOwnerVariable), std::random_device()());
}

Flag backend_flag() {
  return {"--backend", "NAME", "What runs the ranks: sim (the default), mpi or nccl"};
}

Flag timeout_flag() {
  return {"--timeout", "SECONDS",
          "Give a silent rank (mpi, nccl) or target up after this long; 300 unless given"};
}

bool uses_processes(const Arguments& arguments) {
  return arguments.text("--backend") == "mpi" || asks_for_nccl(arguments);
}

void require_implementation_of(const Arguments& arguments, sim::ComputeDevice device) {
  require_choice("backend", arguments.text("--backend").value_or("sim"), {"sim", "mpi", "nccl"});
  asks_for_nccl(arguments) ? require_nccl_on(device) : sim::require_device(device);
}

std::unique_ptr<sim::MpiJob> join_mpi_job(const Arguments& arguments, Console& console) {
  const MpiOptions options = mpi_options_from(arguments);
  if (!uses_processes(arguments) || !sim::is_under_mpi_launcher()) return nullptr;
  mark_start(kStarted);
  auto job = std::make_unique<sim::MpiJob>(options);
  console.job = job.get();
  console.out_style.colour = std::getenv(kColourVariable) != nullptr;
  console.err_style.colour = false;
  if (std::getenv(kProgressVariable) != nullptr)
    console.progress = progress_line(ProgressStyle::Redrawn);
  if (!job->is_first()) {
    console.progress = {};
    console.out.setstate(std::ios::failbit);
    console.err.setstate(std::ios::failbit);
  } else {
    mark_start(kJoined);
  }
  return job;
}

void keep_standard_input(const std::vector<std::string>& paths, const Console& console) {
  if (std::ranges::count(paths, sim::kStandardInput) == 0) return;
  if (console.job == nullptr) {
    spool_standard_input();
    ::setenv(kInputVariable, fmt::format("/proc/{}/fd/0", ::getpid()).c_str(), 1);
    return;
  }
  const char* const kept = std::getenv(kInputVariable);
  if (kept == nullptr || std::freopen(kept, "r", stdin) == nullptr) {
    throw InputError("every process reads the data, but standard input does not reach them all",
                     "Save it as a file, or leave it to shardsim to start the processes.");
  }
}

std::optional<ExitStatus> run_as_mpi_job(const Arguments& arguments, Console& console,
                                         std::int32_t rank_count) {
  if (!uses_processes(arguments)) {
    if (!arguments.has("--timeout") || arguments.has("--target")) return std::nullopt;
    throw InputError("--timeout is for real processes; the simulator sees a hang at once",
                     "Leave it out, or add --backend mpi.");
  }
  if (console.job != nullptr) {
    if (rank_count > console.job->size()) {
      throw InputError(fmt::format("a world of {} ranks does not fit a job of {} processes",
                                   rank_count, console.job->size()),
                       "Start more processes, or leave out --world to use them all.");
    }
    if (asks_for_nccl(arguments)) console.job->use_nccl(device_from(arguments));
    return std::nullopt;
  }
  if (asks_for_nccl(arguments) && device_from(arguments) == sim::ComputeDevice::Cuda) {
    require_gpu_per_rank(rank_count, cuda_gpu_count());
  }
  require_mpi();
  std::vector<std::string> command = {sim::current_executable()};
  command.insert(command.end(), arguments.words.begin(), arguments.words.end());
  sim::MpiLaunch launch = sim::plan_local_mpi_launch(rank_count, command);
  if (console.out_style.colour) launch.environment.push_back(fmt::format("{}=1", kColourVariable));
  if (console.progress.style == ProgressStyle::Redrawn) {
    launch.environment.push_back(fmt::format("{}=1", kProgressVariable));
  }
  // A failed check is no reason for mpirun to add an explanation of its own.
  launch.environment.emplace_back("OMPI_MCA_orte_execute_quiet=1");
  // In memory, because mpirun would lose the results in silence on a full disk.
  const auto output = file_in_memory();
  const auto marks = file_in_memory();
  launch.environment.push_back(
      fmt::format("{}=/proc/{}/fd/{}", kStartVariable, ::getpid(), ::fileno(marks.get())));
  const int status = launch_and_clean_up(arguments, launch, *output, *marks);
  const std::string results = text_in(*output);
  if (results.empty() && status != 0 && !has_joined(*marks)) {
    throw EnvironmentError(
        "MPI could not start the job; standard error has what it said\n  It needs room for files "
        "in /tmp and /dev/shm. --backend sim needs no MPI.");
  }
  if (results.empty() && status != 0 && std::ranges::count(arguments.words, "--json") > 0) {
    throw RankLostError("the job ended before rank 0 gave a result; standard error says why", {0},
                        -1);
  }
  console.out << results;
  const bool is_ours = status <= static_cast<int>(ExitStatus::Lacking);
  return is_ours ? static_cast<ExitStatus>(status) : ExitStatus::CheckFailed;
}

}  // namespace shardsim::cli
