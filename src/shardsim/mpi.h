#pragma once

#include <mpi.h>

#include <memory>

#include "shardsim/comm/mpi_session.h"

// Public: `attach_mpi`, which makes a Communicator of a program's own MPI_Comm. It is the only
// public header that includes MPI's.
namespace shardsim {

/// A session over the ranks of `comm`, all of which call this, for a program that initialises and
/// finalises MPI itself. It uses a duplicate, so its messages never meet the program's. Threaded
/// streams need MPI_THREAD_MULTIPLE. Destroy the session before MPI_Finalize.
[[nodiscard]] std::unique_ptr<MpiSession> attach_mpi(MPI_Comm comm, const MpiOptions& options = {});

}  // namespace shardsim
