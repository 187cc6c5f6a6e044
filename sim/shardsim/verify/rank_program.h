#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "shardsim/core/observer.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// Shares one loader among readers that each take every step once, in order. A step is kept only
/// until the last of them has had it.
class StepFeed {
 public:
  using Listener = std::function<void(const std::shared_ptr<const StepInputs>&)>;

  /// `on_loaded` hears of each step before any reader does.
  StepFeed(BatchLoader& loader, std::int64_t reader_count, Listener on_loaded)
      : loader_(&loader), reader_count_(reader_count), on_loaded_(std::move(on_loaded)) {}

  /// The `index`-th step of this run, or null past the last.
  [[nodiscard]] std::shared_ptr<const StepInputs> take(std::int64_t index);

 private:
  struct Kept {
    std::shared_ptr<const StepInputs> step;
    std::int64_t readers_left = 0;
  };

  BatchLoader* loader_;
  std::int64_t reader_count_;
  Listener on_loaded_;
  std::deque<Kept> kept_;
  std::int64_t first_kept_ = 0;
  bool ended_ = false;
};

/// Where one rank's inputs come from and its observations go.
struct RankEnvironment {
  RankContext& context;
  StepFeed& feed;  ///< The model is one reader, and its unfused reference another.
  Observer& observer;
  Observer& unfused_observer;
  /// Called on the rank's own thread before the first step, and after each has been enqueued.
  std::function<void()> between_steps;
};

/// What every rank of `shardsim run` does, on every backend: it takes the scenario's batches
/// through the library with gradients from the seed. The unfused reference does the same with the
/// fused and the dense kernel swapped, and without any pipeline that should make no difference.
void run_rank(const Scenario& scenario, const EmbeddingsConfig& config, const RunOptions& options,
              const RankEnvironment& environment);

}  // namespace shardsim::sim
