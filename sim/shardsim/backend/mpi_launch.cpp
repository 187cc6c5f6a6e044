#include "shardsim/backend/mpi_launch.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "shardsim/comm/launcher.h"
#include "shardsim/core/error.h"
#include "shardsim/os/subprocess.h"

namespace shardsim::sim {
namespace {

constexpr std::string_view kLocalSettings[] = {
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    // No other machine is reached, so ssh need not be installed.
    "OMPI_MCA_plm=isolated",
    // More ranks than cores. MPICH allows that anyway, and would refuse Open MPI's flag for it.
    "OMPI_MCA_rmaps_base_oversubscribe=1",
    "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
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

}  // namespace

bool is_under_mpi_launcher() {
  return is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK") ||
         is_in_srun_step();
}

std::string current_executable() {
  std::error_code error;
  const std::filesystem::path path = std::filesystem::read_symlink("/proc/self/exe", error);
  if (!error) return path.string();
  throw EnvironmentError(fmt::format(
      "this program's path is unknown ({})\n  start it under mpirun yourself", error.message()));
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
  MpiLaunch launch{.arguments = {"mpirun", "--bind-to", "none", "--host", "localhost", "-np",
                                 std::to_string(rank_count)}};
  launch.arguments.insert(launch.arguments.end(), command.begin(), command.end());
  for (char** entry = environ; *entry != nullptr; ++entry) launch.environment.emplace_back(*entry);
  for (const std::string_view setting : kLocalSettings) {
    const std::string name(setting.substr(0, setting.find('=')));
    if (!is_set(name.c_str())) launch.environment.emplace_back(setting);
  }
  return launch;
}

int run_mpi_launch(const MpiLaunch& launch, int output_descriptor, int error_descriptor,
                   const std::function<bool()>& is_stuck) {
  try {
    Subprocess launcher(
        {launch.arguments, launch.environment, {STDIN_FILENO, output_descriptor, error_descriptor}},
        Subprocess::Cleanup::ByProgram);
    const Termination end = launcher.wait_forwarding_signals(is_stuck);
    if (launcher.exec_error() == 0) return end.signal == 0 ? end.exit_code : 128 + end.signal;
    throw EnvironmentError(
        fmt::format("{} could not be started: {}\n  install Open MPI (apt install openmpi-bin)",
                    launch.arguments[0], std::strerror(launcher.exec_error())));
  } catch (const std::system_error& error) {
    throw EnvironmentError("no process can be started: " + error.code().message());
  }
}

}  // namespace shardsim::sim
