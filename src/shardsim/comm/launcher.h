#pragma once

#include <cstdint>

// What mpirun, mpiexec and srun tell a process through its environment.
namespace shardsim {

/// A batch script and salloc's shell have Slurm's variables too, but are no step of srun's.
[[nodiscard]] bool is_in_srun_step();

/// Throws EnvironmentError unless MPI's world has the size that the launcher started. Under the
/// launcher of another MPI, each process is a world of one and would do the whole job alone.
void require_launchers_size(std::int32_t mpi_size);

}  // namespace shardsim
