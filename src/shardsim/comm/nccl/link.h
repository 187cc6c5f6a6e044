#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::nccl {

/// One direction of a transfer. Exactly one of the pointers is set.
struct Message {
  Rank peer = 0;
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::size_t size_bytes = 0;
};

/// One NCCL communicator, non-blocking so that it can always be aborted. One thread uses it at a
/// time. NCCL's errors are thrown: InvariantError for misuse, and otherwise EnvironmentError.
class Link {
 public:
  /// Aborts the communicator, unless `destroy` has been called.
  virtual ~Link() = default;

  /// Whether the call before, which may go on in the background, is over. Only then may another
  /// follow. Throws an asynchronous error.
  [[nodiscard]] virtual bool is_ready() = 0;
  /// One group of sends and receives, on a cudaStream_t.
  virtual void launch(std::span<const Message> messages, void* stream) = 0;
  virtual void finalize() = 0;
  virtual void destroy() = 0;
};

/// One rank makes it, and all get a copy.
[[nodiscard]] std::vector<std::byte> make_unique_id();

/// Starts to join the communicator, on the calling thread's current GPU.
[[nodiscard]] std::unique_ptr<Link> open_link(std::span<const std::byte> unique_id, Rank rank,
                                              std::int32_t rank_count);

}  // namespace shardsim::nccl
