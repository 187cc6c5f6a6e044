#pragma once

#include <cstddef>
#include <span>

#include "shardsim/comm/mpi/job.h"

namespace shardsim::mpi {

/// One member's side of a collective on which all members have agreed.
struct Payload {
  const Collective& collective;  ///< The allocations that its regions name may be gone.
  const std::byte* send;
  std::byte* receive;
  Rank member;
  std::span<const int> tags;  ///< By member: the tag that it sends with.
};

void move_payload(Job& job, const Meeting& meeting, const Payload& payload);

}  // namespace shardsim::mpi
