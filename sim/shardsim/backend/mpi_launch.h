#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardsim::sim {

/// Whether mpirun, mpiexec or srun started this process, so that it is a rank already.
[[nodiscard]] bool is_under_mpi_launcher();

/// The path of the running program, with which it can start itself as ranks.
[[nodiscard]] std::string current_executable();

struct MpiLaunch {
  std::vector<std::string> arguments;    ///< The first is the program, which is found on PATH.
  std::vector<std::string> environment;  ///< All of it, as NAME=value.
};

/// How Open MPI runs `command` as `rank_count` processes on this machine alone: as root too, with
/// more ranks than cores, and over shared memory and loopback only. Settings that the environment
/// has already are kept. Throws InputError for a count or an argument that mpirun cannot take.
[[nodiscard]] MpiLaunch plan_local_mpi_launch(std::int32_t rank_count,
                                              const std::vector<std::string>& command);

/// Runs the job and returns its exit status, or 128 plus the signal that ended it. Its standard
/// output and error go to these descriptors. Throws EnvironmentError if there is no mpirun.
/// Under a SignalHold, a signal to this process ends the job first. mpirun is killed once
/// `is_stuck` says so.
[[nodiscard]] int run_mpi_launch(const MpiLaunch& launch, int output_descriptor = 1,
                                 int error_descriptor = 2,
                                 const std::function<bool()>& is_stuck = {});

}  // namespace shardsim::sim
