#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "shardsim/comm/communicator.h"

namespace shardsim {

class GpuTransport;

/// Follows "rank N: " in what the other ranks throw after an EnvironmentError in a collective.
inline constexpr std::string_view kLackingWords = "its machine lacks something: ";

/// The lost ranks neither raised an error nor died: they left the others waiting.
class RankStalledError final : public RankLostError {
 public:
  explicit RankStalledError(const RankLostError& loss) : RankLostError(loss) {}
};

struct MpiOptions {
  /// How long a rank waits for its peers without any progress before it gives them up for lost.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// MPI counts in 32 bits, so payloads move in pieces of at most this size. The same on all ranks.
  std::size_t chunk_bytes = std::size_t{256} << 20U;
};

/// This process as one rank of a job. Collectives run on the host, inline or threaded, and fail
/// with CollectiveMismatchError or RankLostError. A failure on one rank spreads to all.
class MpiSession {
 public:
  /// Waits until every rank has got here, so destroy the streams and print the results first. If a
  /// rank was lost, it writes the reason to standard error and aborts the job with status 1.
  virtual ~MpiSession() = default;

  [[nodiscard]] virtual Communicator& world() = 0;
  /// How many collectives this rank has checked against its peers', in all groups.
  [[nodiscard]] virtual std::int64_t matched_collectives() const = 0;
  /// Tells the other ranks that this one gives up. Their collectives throw a RankLostError that
  /// reads "rank N: `cause`". Does nothing if the job has failed already.
  virtual void fail(const std::string& cause) = 0;
  /// Whether this rank knows of a failure.
  [[nodiscard]] virtual bool has_failed() = 0;
  /// The program has told its user of the failure, so the destructor will not.
  virtual void mark_failure_reported() = 0;

  /// Another world, for a GPU's streams: the session checks each collective of its groups, and
  /// `transport` moves it. All ranks call this, in the same order.
  [[nodiscard]] virtual std::unique_ptr<Communicator> world_over(
      std::shared_ptr<GpuTransport> transport) = 0;
  /// Polls `is_done`, which depends on all ranks, with a collective's timeout and failures.
  virtual void await_all(const std::string& description, const std::function<bool()>& is_done) = 0;
};

/// Throws EnvironmentError, with a remedy, if the library was built without MPI.
void require_mpi();

/// Initialises MPI, which a process can do once; the session finalises it. A launcher ends a job
/// whose rank has died with SIGTERM, so that signal is put off for a moment to name the rank.
[[nodiscard]] std::unique_ptr<MpiSession> start_mpi(const MpiOptions& options = {});

}  // namespace shardsim
