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

namespace shardsim::sim {

/// What one simulated rank has.
class RankContext {
 public:
  virtual ~RankContext() = default;

  [[nodiscard]] virtual Communicator& communicator() = 0;
  /// The rank's own device: cpu:(its number on its host).
  [[nodiscard]] virtual Device& device() = 0;
  /// Any device of the rank's host, CUDA ones too. All are simulated in host memory.
  [[nodiscard]] virtual Device& device(DeviceId id) = 0;
  /// Ends the run early, without a failure.
  virtual void stop_simulation() = 0;
};

struct SimulationOptions {
  World world;
  std::uint64_t schedule_seed = 0;
  /// Streams ignore the waits with these labels, which shows whether a wait is needed.
  std::vector<std::string> dropped_waits;
};

enum class FailureKind : std::uint8_t {
  Deadlock,
  CollectiveMismatch,
  Race,
  Misplacement,
  RankError,  ///< A rank, or work on one of its streams, threw.
};

/// What ended a run. The message reads on its own.
struct RuntimeFailure {
  FailureKind kind = FailureKind::RankError;
  std::string message;
  std::vector<Rank> ranks;
  std::int64_t step = -1;
  std::string table;
  std::exception_ptr error;  ///< For RankError.
};

struct RuntimeReport {
  std::optional<RuntimeFailure> failure;
  bool stopped = false;  ///< By `stop_simulation`.
  std::int64_t finished_ranks = 0;
  std::int64_t matched_collectives = 0;  ///< One per member of each collective.
  std::int64_t ordered_accesses = 0;     ///< Accesses checked against earlier ones.
  std::int64_t placed_operands = 0;
  std::uint64_t schedule_fingerprint = 0;  ///< Equal for equal interleavings.
};

/// Runs `program` once for each rank, as fibers of the calling thread, in an order drawn from the
/// schedule seed. The first failure ends every rank, before any work that would corrupt memory.
[[nodiscard]] RuntimeReport simulate(const SimulationOptions& options,
                                     const std::function<void(RankContext&)>& program);

}  // namespace shardsim::sim
