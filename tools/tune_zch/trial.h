#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/observer.h"
#include "tools/tune_zch/recording.h"

namespace shardsim::sim::tuning {

/// Each is a bound of its own: a policy may give up earlier hits for later ones.
struct HitBound {
  std::int64_t whole = 0;
  std::int64_t earlier = 0;
  std::int64_t later = 0;
};

/// The most hits that any policy could have with `slot_count` slots, knowing the future and free of
/// shards, if it gives an id a slot at most `delay` steps after one that has the id.
///
/// With no delay and no id twice in a step, this is exactly Belady's optimum with bypassing.
[[nodiscard]] HitBound hit_bound_of(const IdStream& stream, std::int64_t slot_count,
                                    std::int64_t delay = 0);

/// A row-wise table's settings, and what its remappers made of a feature's ids.
struct Trial {
  std::int64_t slots = 0;  ///< All its rows, the fallback rows too.
  ManagedCollisionConfig config;

  RemapCounts whole;
  RemapCounts earlier;
  RemapCounts later;
  std::vector<RemapCounts> over_time;  ///< Up to 20 equal stretches of the steps.
  std::vector<std::int64_t> ids_per_rank;
  double cpu_seconds = 0;  ///< Routing and remapping, summed over the ranks.
  std::int64_t memory_bytes = 0;
  HitBound bound;  ///< For any policy that admits as late as this one may.

  [[nodiscard]] bool is(CollisionKind kind) const { return config.kind == kind; }
  /// The busiest rank's share of the ids.
  [[nodiscard]] double busiest_share() const;
};

/// Runs the stream through the table's remappers as `train` does, and fills in the measurements.
void replay(const IdStream& stream, const Options& options, Trial& trial);

/// The fp32 weights, and what the remappers take in `train` once they are full.
[[nodiscard]] std::int64_t memory_of(const Trial& trial, const Options& options,
                                     const IdProfile& profile, std::int64_t ids_per_step);

}  // namespace shardsim::sim::tuning
