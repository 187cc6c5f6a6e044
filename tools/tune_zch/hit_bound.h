#pragma once

#include <cstdint>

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

}  // namespace shardsim::sim::tuning
