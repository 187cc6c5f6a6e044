#pragma once

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/device/cpu_device.h"

// Public: streams, tensors and collectives, for per-rank code that runs unchanged under the
// simulator and over MPI.
namespace shardsim {

/// Later work on `stream` runs once every member has got this far.
inline void barrier(Stream& stream, Communicator& group, const CollectiveName& name) {
  group.enqueue(stream, {.kind = CollectiveKind::Barrier, .label = name.label, .step = name.step});
}

/// Replaces `values` by the root's, which must be as many.
template <typename T>
void broadcast(Stream& stream, Communicator& group, const CollectiveName& name,
               const Tensor<T>& values, Rank root) {
  group.enqueue(stream, {.kind = CollectiveKind::Broadcast,
                         .label = name.label,
                         .step = name.step,
                         .type = element_type_of<T>(),
                         .send = group.rank() == root ? values.region() : Region(),
                         .receive = values.region(),
                         .root = root});
}

}  // namespace shardsim
