#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "shardsim/cli/command.h"
#include "shardsim/cli/console.h"

// --backend mpi. The command runs twice: as the user started it, where it checks its input and
// starts mpirun, and then in each process of the job.
namespace shardsim::cli {

[[nodiscard]] Flag backend_flag();
[[nodiscard]] Flag timeout_flag();

/// Null unless --backend mpi is given and a launcher started this process. It also sets up the
/// console, on which only the job's first process speaks.
[[nodiscard]] std::unique_ptr<sim::MpiJob> join_mpi_job(const Arguments& arguments,
                                                        Console& console);

/// With --backend mpi outside a job, runs the whole command again as `rank_count` processes and
/// returns how that ended. Within one, throws InputError if it has fewer.
[[nodiscard]] std::optional<ExitStatus> run_as_mpi_job(const Arguments& arguments, Console& console,
                                                       std::int32_t rank_count);

}  // namespace shardsim::cli
