#pragma once

#include <memory>
#include <mutex>

#include "shardsim/comm/gpu_transport.h"
#include "shardsim/comm/nccl/link.h"
#include "shardsim/comm/nccl_session.h"

namespace shardsim::nccl {

/// Moves the payloads of all groups over one NCCL communicator.
///
/// An NCCL kernel holds its GPU until the peer's runs, so two that start in opposite orders on two
/// GPUs may wait for each other for ever. Here each collective's stream first waits for the
/// collective enqueued before it, and its launch returns only once the GPU has finished it. So all
/// ranks follow their programs' order, and one thread at a time is in NCCL. A CUDA call that waits
/// for the whole GPU, as freeing memory may, is safe too: the rank whose launch it delays has no
/// NCCL kernel running.
///
/// Sends and receives involve only their two ends, so a subgroup needs no communicator of its own.
class Transport final : public GpuTransport {
 public:
  Transport(std::unique_ptr<Link> link, GpuAdder add) : link_(std::move(link)), add_(add) {}

  void enqueue(Stream& stream, Work work) override;
  /// Aborts the communicator before it throws.
  void move(GpuQueue& queue, const Payload& payload, std::span<const Rank> world_ranks,
            const AwaitPeers& await) override;

  /// Null if it was aborted. Nothing can be moved afterwards.
  [[nodiscard]] std::unique_ptr<Link> take_link();

 private:
  std::mutex order_mutex_;
  std::shared_ptr<Event> last_collective_;
  std::mutex link_mutex_;
  std::unique_ptr<Link> link_;
  GpuAdder add_;
};

}  // namespace shardsim::nccl
