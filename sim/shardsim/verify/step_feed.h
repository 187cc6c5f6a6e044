#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "shardsim/scenario/batches/batch_loader.h"

namespace shardsim::sim {

/// Shares one dealer among readers that each take every step once, in order. A step is kept only
/// until the last of them has had it.
class StepFeed {
 public:
  using Listener = std::function<void(const std::shared_ptr<const StepInputs>&)>;

  /// `on_loaded` hears of each step before any reader does.
  StepFeed(BatchLoader& loader, std::int64_t reader_count, Listener on_loaded);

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

}  // namespace shardsim::sim
