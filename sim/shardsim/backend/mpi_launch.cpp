#include "shardsim/backend/mpi_launch.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>

#include "shardsim/comm/launcher.h"
#include "shardsim/core/error.h"
#include "shardsim/os/interruption.h"

namespace shardsim::sim {
namespace {

constexpr std::string_view kLocalSettings[] = {
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    // No other machine is reached, so ssh need not be installed.
    "OMPI_MCA_plm=isolated",
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=self,vader",
    // Containers often forbid one process to read another's memory.
    "OMPI_MCA_btl_vader_single_copy_mechanism=none",
    "OMPI_MCA_oob_tcp_if_include=lo",
    "PMIX_MCA_ptl_tcp_if_include=lo",
    "NCCL_SOCKET_IFNAME=lo",
    // A rank that spins keeps the one that it waits for off the core.
    "OMPI_MCA_mpi_yield_when_idle=1",
#ifdef __SANITIZE_ADDRESS__
    // Open MPI leaks, from modules that it has unloaded by the time that they could be named.
    "LSAN_OPTIONS=detect_leaks=0",
#endif
};

bool is_set(const char* name) { return std::getenv(name) != nullptr; }

std::vector<char*> null_terminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

volatile std::sig_atomic_t is_asked_to_pause = 0;

// Passes Ctrl-C and Ctrl-Z on, since mpirun does not hear the terminal.
int wait_for_launcher(pid_t launcher) {
  const auto on_pause = std::signal(SIGTSTP, [](int) { is_asked_to_pause = 1; });
  int status = 0;
  for (bool is_ending = false; ::waitpid(launcher, &status, WNOHANG) == 0;) {
    if (is_interrupted() && !is_ending) is_ending = ::kill(launcher, SIGTERM) == 0;
    if (is_asked_to_pause != 0) {
      is_asked_to_pause = 0;
      ::kill(launcher, SIGTSTP);
      std::raise(SIGSTOP);
      ::kill(launcher, SIGCONT);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  std::signal(SIGTSTP, on_pause);
  return status;
}

}  // namespace

bool is_under_mpi_launcher() {
  return is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK") ||
         is_in_srun_step();
}

std::string current_executable() {
  std::array<char, PATH_MAX> path{};
  const ssize_t length = ::readlink("/proc/self/exe", path.data(), path.size());
  if (length < 0) {
    throw EnvironmentError(
        fmt::format("this program's path is unknown ({})\n  start it under mpirun yourself",
                    std::strerror(errno)));
  }
  return {path.data(), static_cast<std::size_t>(length)};
}

MpiLaunch plan_local_mpi_launch(std::int32_t rank_count, const std::vector<std::string>& command) {
  SHARDSIM_ASSERT(!command.empty());
  if (rank_count < 1) {
    throw InputError(fmt::format("a job cannot have {} ranks", rank_count), "use at least 1");
  }
  if (std::ranges::find(command, ":") != command.end()) {
    throw InputError(R"(mpirun takes the argument ":" as the start of another program)",
                     R"(write a file of that name as "./:")");
  }
  MpiLaunch launch{.arguments = {"mpirun", "--oversubscribe", "--bind-to", "none", "--host",
                                 "localhost", "-np", std::to_string(rank_count)}};
  launch.arguments.insert(launch.arguments.end(), command.begin(), command.end());
  for (char** entry = environ; *entry != nullptr; ++entry) launch.environment.emplace_back(*entry);
  for (const std::string_view setting : kLocalSettings) {
    const std::string name(setting.substr(0, setting.find('=')));
    if (!is_set(name.c_str())) launch.environment.emplace_back(setting);
  }
  return launch;
}

int run_mpi_launch(const MpiLaunch& launch, int output_descriptor, int error_descriptor) {
  const std::vector<char*> arguments = null_terminated(launch.arguments);
  const std::vector<char*> environment = null_terminated(launch.environment);
  // The child reports a failed exec through this pipe; a successful one closes it.
  std::array<int, 2> report{};
  const pid_t parent = ::getpid();
  const pid_t child = ::pipe2(report.data(), O_CLOEXEC) == 0 ? ::fork() : -1;
  if (child < 0)
    throw EnvironmentError(fmt::format("no process can be started: {}", std::strerror(errno)));
  if (child == 0) {
    // A second signal makes mpirun quit at once and leave its ranks and files behind, so it must
    // not get those of our process group as well as ours.
    ::setpgid(0, 0);
    std::signal(SIGTERM, SIG_DFL);
    // Outside the terminal's group, it would be stopped for using the terminal.
    std::signal(SIGTTOU, SIG_IGN);
    std::signal(SIGTTIN, SIG_IGN);
    // However this process ends, mpirun hears of it and takes its ranks along.
    ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (::getppid() != parent) ::_exit(1);
    ::dup2(output_descriptor, STDOUT_FILENO);
    ::dup2(error_descriptor, STDERR_FILENO);
    ::execvpe(arguments[0], arguments.data(), environment.data());
    ::_exit(::write(report[1], &errno, sizeof errno) < 0 ? 1 : 0);
  }
  ::close(report[1]);
  int error = 0;
  while (::read(report[0], &error, sizeof error) < 0) SHARDSIM_ASSERT(errno == EINTR);
  ::close(report[0]);
  const int status = wait_for_launcher(child);
  if (error != 0) {
    throw EnvironmentError(
        fmt::format("{} could not be started: {}\n  install Open MPI (apt install openmpi-bin)",
                    arguments[0], std::strerror(error)));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace shardsim::sim
