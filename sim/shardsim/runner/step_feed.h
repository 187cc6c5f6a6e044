#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "shardsim/scenario/dealer.h"

namespace shardsim::sim {

/// Shares one dealer among readers that each take every step once, in order. A step is kept only
/// until the last of them has had it.
class StepFeed {
 public:
  using Listener = std::function<void(const std::shared_ptr<const DealtStep>&)>;

  /// `on_dealt` hears of each step before any reader does.
  StepFeed(Dealer& dealer, std::int64_t reader_count, Listener on_dealt);

  /// The `index`-th step of this run, or null past the last.
  [[nodiscard]] std::shared_ptr<const DealtStep> take(std::int64_t index);

 private:
  struct Kept {
    std::shared_ptr<const DealtStep> step;
    std::int64_t readers_left = 0;
  };

  Dealer* dealer_;
  std::int64_t reader_count_;
  Listener on_dealt_;
  std::deque<Kept> kept_;
  std::int64_t first_kept_ = 0;
  bool ended_ = false;
};

}  // namespace shardsim::sim
