#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "shardsim/comm/communicator.h"

namespace shardsim {

/// What a transport does for one collective. Ranks are numbered in the group, and no size is 0.
class Transfers {
 public:
  virtual ~Transfers() = default;

  virtual void send(Rank member, const std::byte* from, std::size_t size_bytes) = 0;
  virtual void receive(Rank member, std::byte* to, std::size_t size_bytes) = 0;
  /// Carries out, all together, the sends and receives given since the last call.
  virtual void finish() = 0;

  virtual void copy(std::byte* to, const std::byte* from, std::size_t size_bytes) = 0;
  /// As `add_elements` does.
  virtual void add(ElementType type, std::byte* sums, const std::byte* terms,
                   std::size_t size_bytes) = 0;
  /// Unset memory until the collective ends. Called at most once.
  [[nodiscard]] virtual std::byte* scratch(std::size_t size_bytes) = 0;
};

/// One member's side of a collective on which all members have agreed.
struct Payload {
  const Collective& collective;  ///< The allocations that its regions name may be gone.
  const std::byte* send;
  std::byte* receive;
  Rank member;
  std::int32_t member_count;
};

/// Every collective is made of sends and receives, so all transports give the same bits.
void move_payload(Transfers& transfers, const Payload& payload);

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
