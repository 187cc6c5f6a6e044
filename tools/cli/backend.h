#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/backend/backend.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"

// --backend mpi and nccl. The command runs twice: as the user started it, where it checks its input
// and starts mpirun, and then in each process of the job.
namespace shardsim::cli {

[[nodiscard]] Flag backend_flag();
[[nodiscard]] Flag timeout_flag();

/// Whether the --backend is one of real processes.
[[nodiscard]] bool uses_processes(const Arguments& arguments);
/// Throws InputError for a --backend and a --device that do not go together, and
/// EnvironmentError if this machine or this build lacks one.
void require_implementation_of(const Arguments& arguments, sim::ComputeDevice device);

/// A name for an analysis's temporary files that no other process has. In a job, it starts with
/// that of the process that started the job.
[[nodiscard]] std::string owner_of_temporary_files();

/// Null unless such a backend is given and a launcher started this process. It also sets up the
/// console, on which only the job's first process speaks.
[[nodiscard]] std::unique_ptr<sim::MpiJob> join_mpi_job(const Arguments& arguments,
                                                        Console& console);

/// With such a backend outside a job, runs the whole command again as `rank_count` processes and
/// returns how that ended. Within one, throws InputError if it has fewer, and starts NCCL if that
/// is asked for. With another backend, throws InputError for a --timeout.
[[nodiscard]] std::optional<ExitStatus> run_as_mpi_job(const Arguments& arguments, Console& console,
                                                       std::int32_t rank_count);

/// If one of the data's paths is "-", lets it be read any number of times, and by the processes of
/// a job that this one starts. Throws InputError in a job that something else started.
void keep_standard_input(const std::vector<std::string>& paths, const Console& console);

}  // namespace shardsim::cli
