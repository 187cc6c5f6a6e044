#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/core/index.h"
#include "shardsim/device/device.h"
#include "shardsim/runtime/source_place.h"
#include "shardsim/runtime/timeline.h"

namespace shardsim {
class Gpu;
}  // namespace shardsim

namespace shardsim::sim {

/// What a backend gives one rank.
class RankContext {
 public:
  virtual ~RankContext() = default;

  [[nodiscard]] virtual Communicator& communicator() = 0;
  /// The rank's own device: cpu:(its number on its host), or cuda: that, given a GPU.
  [[nodiscard]] virtual Device& device() = 0;
  /// Any device of the rank's host, CUDA ones too. Without a GPU, all are in host memory.
  [[nodiscard]] virtual Device& device(DeviceId id) = 0;
  /// Ends the run early, without a failure. In the simulator it returns, and no work runs after it.
  /// Real processes must all call it at the same point, and it unwinds them.
  virtual void stop_simulation() = 0;
  /// Tells the other ranks of an error before this one unwinds through streams that may wait for
  /// them. The simulator needs no telling.
  virtual void announce_error(const std::exception& /*error*/) {}
};

using RankProgram = std::function<void(RankContext&)>;

/// The rank and its streams move only when no other can.
struct SlowRank {
  Rank rank = 0;
  std::int64_t slowdown = 10;  ///< How many times longer its work takes on the timeline.
};

/// The rank stops for good in place of an operation: an `enqueue` or a `synchronize`. What it
/// enqueued before still runs. The failure is a RankError that holds a RankLostError.
struct RankDeath {
  Rank rank = 0;
  std::int64_t operation = 0;  ///< Counted from 0; see RuntimeReport::operation_counts.
};

struct SimulationOptions {
  World world;
  std::uint64_t schedule_seed = 0;
  /// Streams ignore the waits with these labels, which shows whether a wait is needed.
  std::vector<std::string> dropped_waits;
  std::optional<SlowRank> slow_rank;
  std::optional<RankDeath> death;
  bool record_timeline = false;
  /// If given, it holds the memory and runs the launches of every device of every rank.
  std::shared_ptr<Gpu> gpu;
  /// Called every so many moves, outside any rank. What it throws ends the run as a RankError.
  std::function<void()> heartbeat;
};

enum class FailureKind : std::uint8_t {
  Deadlock,
  CollectiveMismatch,
  Race,
  Misplacement,
  IllegalBuffer,  ///< A real backend would refuse or misread it.
  RankError,      ///< A rank, or work on one of its streams, threw.
};

struct WorkPlace {
  std::int32_t lane = 0;
  std::int64_t position = 0;  ///< Among the tasks of its stream, from 1.
};

/// What ended a run. The message reads on its own.
struct RuntimeFailure {
  FailureKind kind = FailureKind::RankError;
  std::string message;
  std::vector<Rank> ranks;
  std::int64_t step = -1;
  std::string table;
  std::exception_ptr error;        ///< For RankError, and for a hang of real processes.
  std::vector<WorkPlace> blamed;   ///< The work that it is about, all of the first of `ranks`.
  std::vector<SourcePlace> where;  ///< For ranks that run a user's script.
};

struct RuntimeReport {
  std::optional<RuntimeFailure> failure;
  bool stopped = false;  ///< By `stop_simulation`.
  std::int64_t finished_ranks = 0;
  std::int64_t matched_collectives = 0;  ///< One per member of each collective.
  std::int64_t moved_bytes = 0;          ///< Received in them.
  std::int64_t ordered_accesses = 0;     ///< Accesses checked against earlier ones.
  bool could_race = false;               ///< Two streams used one buffer, or a GPU's threads ran.
  bool dropped_a_wait = false;
  std::int64_t placed_operands = 0;
  std::uint64_t schedule_fingerprint = 0;      ///< Equal for equal interleavings.
  std::vector<std::int64_t> operation_counts;  ///< By rank.
  std::vector<TimelineSpan> timeline;          ///< If asked for; by rank, then stream, then time.
};

/// Runs `program` once for each rank, as fibers of the calling thread, in an order drawn from the
/// schedule seed. The first failure ends every rank, before any work that would corrupt memory.
///
/// A rank is ended by an exception, not derived from std::exception, out of its next `enqueue` or
/// `synchronize`, so a destructor that calls either needs `catch (...)`. Threads may run separate
/// simulations at once. Throws ConfigError for an illegal world or a fault on a rank outside it.
[[nodiscard]] RuntimeReport simulate(const SimulationOptions& options, const RankProgram& program);

}  // namespace shardsim::sim
