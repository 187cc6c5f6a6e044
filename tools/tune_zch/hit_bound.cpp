// For an id to hit, it must stay in a slot from the last step that had it (or, with a delay, from
// that much later) until this one. So the best policy packs the most stays into the slots. Stays
// come by ascending end, and for that order it is optimal to put each in the slot that fell free
// last before it begins, and to refuse it if there is none. That needs no look ahead.
//
// An id that comes k times in a step makes its stay worth k hits, and the best packing by worth
// cannot be found greedily. But any packing's worth is the number of its stays worth at least 1,
// plus those worth at least 2, and so on. Packing each such layer on its own can only give more.

#include "tools/tune_zch/trial.h"

#include <algorithm>
#include <map>

#include "shardsim/collision/collision_index.h"
#include "shardsim/core/error.h"

namespace shardsim::sim::tuning {
namespace {

class StayPacker {
 public:
  explicit StayPacker(std::int64_t slot_count) : slot_count_(slot_count) {}

  /// Whether the stay gets a slot of its layer, which counts from 0.
  bool pack(std::int64_t layer, Range stay) {
    if (layer >= count_of(layers_)) layers_.resize(layer + 1, {{0, slot_count_}});
    FreeSince& slots = layers_[layer];
    auto latest = slots.upper_bound(stay.begin);
    if (latest == slots.begin()) return false;
    --latest;
    if (--latest->second == 0) slots.erase(latest);
    ++slots.try_emplace(slots.end(), stay.end, 0)->second;
    return true;
  }

 private:
  /// How many slots have been free since each step.
  using FreeSince = std::map<std::int64_t, std::int64_t>;

  std::int64_t slot_count_;
  std::vector<FreeSince> layers_;
};

struct Sighting {
  std::int64_t step = -1;
  std::int64_t step_before = -1;
  std::int64_t repeats = 0;  ///< So far, in `step`.
};

}  // namespace

HitBound hit_bound_of(const IdStream& stream, std::int64_t slot_count, std::int64_t delay) {
  SHARDSIM_ASSERT(slot_count > 0);
  HitBound bound;
  StayPacker whole(slot_count);
  StayPacker later(slot_count);
  collision::PositionIndex index;
  std::vector<Sighting> sightings;
  stream.for_each_step([&](std::int64_t step, const std::vector<std::int64_t>& ids) {
    const bool is_earlier = step < stream.earlier_step_count();
    for (const std::int64_t id : ids) {
      const std::int64_t position = index.insert(id, count_of(sightings));
      if (position == count_of(sightings)) sightings.emplace_back();
      Sighting& seen = sightings[position];
      seen = seen.step == step ? Sighting{step, seen.step_before, seen.repeats + 1}
                               : Sighting{step, seen.step};
      if (seen.step_before < 0) continue;
      const Range stay{std::min(seen.step_before + delay, step - 1), step};
      if (whole.pack(seen.repeats, stay)) ++bound.whole;
      if (!is_earlier && later.pack(seen.repeats, stay)) ++bound.later;
    }
    if (is_earlier) bound.earlier = bound.whole;
  });
  return bound;
}

}  // namespace shardsim::sim::tuning
