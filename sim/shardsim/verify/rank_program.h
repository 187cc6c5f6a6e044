#pragma once

#include <functional>

#include "shardsim/comm/communicator.h"
#include "shardsim/core/observer.h"
#include "shardsim/verify/run.h"
#include "shardsim/verify/step_feed.h"

namespace shardsim::sim {

/// What a backend gives one rank.
struct RankEnvironment {
  Communicator* world = nullptr;
  Device* device = nullptr;
  std::function<Device&(DeviceId)> find_device;  ///< For a pool's device map.
  StepFeed* feed = nullptr;                      ///< See `feed_readers_per_rank`.
  Observer* observer = nullptr;
  Observer* unfused_observer = nullptr;
  /// Called on the rank's own thread before the first step, and after each has been enqueued.
  std::function<void()> between_steps;
  /// Hears of an error before the rank unwinds through streams that may wait for other ranks.
  std::function<void(const std::exception&)> on_error = [](const std::exception&) {};
};

[[nodiscard]] inline std::int64_t feed_readers_per_rank(const RunOptions& options) {
  return options.runs_unfused ? 2 : 1;
}

/// What every rank of `shardsim run` does, on every backend: it takes the scenario's batches
/// through the library with gradients from the seed. A twin does the same with the fused and the
/// dense kernel swapped, and without any pipeline that should make no difference.
void run_rank(const Scenario& scenario, const EmbeddingsConfig& config, const RunOptions& options,
              const RankEnvironment& environment);

}  // namespace shardsim::sim
