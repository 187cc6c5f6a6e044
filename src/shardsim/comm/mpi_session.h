#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "shardsim/comm/communicator.h"

namespace shardsim {

struct MpiOptions {
  /// How long a rank waits for its peers without any progress before it gives them up for lost.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// MPI counts in 32 bits, so payloads move in pieces of at most this size. The same on all ranks.
  std::size_t chunk_bytes = std::size_t{256} << 20U;
};

/// This process as one rank of a job. Collectives run on CPU streams, inline or threaded, and fail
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
};

/// Throws EnvironmentError, with a remedy, if the library was built without MPI.
void require_mpi();

/// Initialises MPI, which a process can do once; the session finalises it. A launcher ends a job
/// whose rank has died with SIGTERM, so that signal is put off for a moment to name the rank.
[[nodiscard]] std::unique_ptr<MpiSession> start_mpi(const MpiOptions& options = {});

}  // namespace shardsim
