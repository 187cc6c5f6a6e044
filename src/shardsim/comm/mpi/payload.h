#pragma once

#include <span>

#include "shardsim/comm/mpi/job.h"
#include "shardsim/comm/transfers.h"

namespace shardsim::mpi {

/// Moves it through MPI itself. `tags` has, by member, the tag that it sends with.
void move_host_payload(Job& job, const Meeting& meeting, const Payload& payload,
                       std::span<const int> tags);

}  // namespace shardsim::mpi
