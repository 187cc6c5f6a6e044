#pragma once

#include <functional>
#include <span>

#include "shardsim/comm/transfers.h"

namespace shardsim {

/// Returns once `is_done`, which it polls. Throws what `is_done` throws, the failure of any other
/// rank, or at the session's timeout a RankLostError about `peers`, as the world numbers them.
using AwaitPeers =
    std::function<void(std::span<const Rank> peers, const std::function<bool()>& is_done)>;

/// Moves payloads between GPUs for the groups of an MPI session, which has checked them first.
class GpuTransport {
 public:
  virtual ~GpuTransport() = default;

  /// Enqueues a collective, whose launch will call `move`.
  virtual void enqueue(Stream& stream, Work work) = 0;
  virtual void move(GpuQueue& queue, const Payload& payload, std::span<const Rank> world_ranks,
                    const AwaitPeers& await) = 0;
};

}  // namespace shardsim
