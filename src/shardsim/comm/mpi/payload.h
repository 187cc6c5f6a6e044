#pragma once

#include <span>

#include "shardsim/comm/mpi/job.h"
#include "shardsim/comm/transfers.h"

namespace shardsim::mpi {

/// Moves it through MPI itself. `tags` has, by member, the tag that it sends with.
void move_host_payload(Job& job, const Rendezvous& rendezvous, const Payload& payload,
                       std::span<const int> tags);

/// The same for a GPU's managed memory. MPI may pin a buffer for a network card, or take it for one
/// that CUDA can share between processes, and neither holds for pages that migrate.
void move_through_host_copies(Job& job, const Rendezvous& rendezvous, const Payload& payload,
                              std::span<const int> tags);

}  // namespace shardsim::mpi
