#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/core/random.h"

namespace shardsim::sim::runtime {

/// Something that moves when the scheduler says so: a rank's host, a stream, or a group whose
/// members have all reached a collective.
class Actor {
 public:
  static constexpr std::int32_t kHostLane = 0;  ///< A rank's streams count from 1.
  static constexpr std::int32_t kGroupLane = -1;

  Actor(Rank rank, std::int32_t lane) : rank_(rank), lane_(lane) {}
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  virtual ~Actor() = default;

  [[nodiscard]] Rank rank() const { return rank_; }
  [[nodiscard]] std::int32_t lane() const { return lane_; }
  virtual void step() = 0;

 private:
  Rank rank_;
  std::int32_t lane_;
};

/// Picks who moves next, in constant time. Ready actors stand in tiers, and one of the first tier
/// that has any is drawn at random. The seed also picks how tiers are given out, because a fair
/// draw almost never leaves one stream far behind, which is where ordering bugs show.
class Scheduler {
 public:
  /// `slow_rank` is -1 if there is none.
  Scheduler(std::uint64_t seed, std::int32_t world_size, Rank slow_rank);

  /// Requires that the actor is not ready already.
  void make_ready(Actor& actor);
  [[nodiscard]] std::size_t ready_count() const { return ready_count_; }
  /// Takes the next actor out. Requires that one is ready.
  [[nodiscard]] Actor& pick();
  /// Uniform in [0, bound).
  [[nodiscard]] std::int64_t draw(std::int64_t bound);
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_.bits(); }

 private:
  enum class Strategy : std::uint8_t {
    Uniform,
    EagerStreams,
    LazyStreams,
    StarvedLane,
    StarvedRank,
    ShiftingPriorities,
  };
  static constexpr std::int64_t kStrategyCount = 6;
  static constexpr std::size_t kStrategyTiers = 4;

  [[nodiscard]] std::size_t tier_of(const Actor& actor) const;

  Random random_;
  std::int64_t draw_count_ = 0;
  Strategy strategy_;
  std::int32_t starved_lane_;
  Rank starved_rank_;
  std::int64_t draws_per_shift_;
  Rank slow_rank_;
  std::array<std::vector<Actor*>, kStrategyTiers + 1> tiers_;  ///< The last is the slow rank's.
  std::size_t ready_count_ = 0;
  Random fingerprint_{0};
};

}  // namespace shardsim::sim::runtime
