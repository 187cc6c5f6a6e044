#pragma once

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/embedding/replica_kernel.h"

namespace shardsim {

/// 2D parallel: averages, over the ranks that hold the same shards, the weights and all optimizer
/// state of every row that any of them has trained since the last time. Other rows are equal
/// already, and averaging could only round them. Blocks the host while the rows are agreed on.
void average_replicas(Stream& stream, Communicator& replicas, const ReplicaKernel& kernel,
                      const TableShards& shards, std::int64_t step, bool note_for_reports);

}  // namespace shardsim
