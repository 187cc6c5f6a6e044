#pragma once

#include <span>

#include "shardsim/comm/transfers.h"
#include "shardsim/device/gpu.h"

namespace shardsim::sim::runtime {

/// Copies and sums in the host's memory or, given a queue, in its GPU's.
void copy_on(GpuQueue* gpu, std::byte* to, const std::byte* from, std::size_t size_bytes);
void add_on(GpuQueue* gpu, ElementType type, std::byte* sums, const std::byte* terms,
            std::size_t size_bytes);

/// Moves a collective's payloads, which are by member, with the sends and receives that MPI and
/// NCCL are given. Throws InvariantError if those do not pair up, where a real job would hang.
void move_pairwise(std::span<const Payload> payloads, GpuQueue* gpu);

}  // namespace shardsim::sim::runtime
