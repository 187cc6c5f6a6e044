#include "shardsim/runtime/happens_before.h"

#include <algorithm>

namespace shardsim::sim::runtime {

void VectorClock::advance(std::int32_t lane, std::int64_t position) {
  if (static_cast<std::size_t>(lane) >= positions_.size()) positions_.resize(lane + 1);
  positions_[lane] = position;
}

void VectorClock::join(const VectorClock& other) {
  if (other.positions_.size() > positions_.size()) positions_.resize(other.positions_.size());
  for (std::size_t lane = 0; lane < other.positions_.size(); ++lane) {
    positions_[lane] = std::max(positions_[lane], other.positions_[lane]);
  }
}

const Access* AccessHistory::find_conflict(const Access& access, const VectorClock& clock) const {
  for (const std::vector<Access>& lane : lanes_) {
    for (auto other = lane.rbegin(); other != lane.rend() && !other->work.precedes(clock);
         ++other) {
      if ((access.is_write || other->is_write) && access.begin_byte < other->end_byte &&
          other->begin_byte < access.end_byte) {
        return &*other;
      }
    }
  }
  return nullptr;
}

void AccessHistory::add(const Access& access, const VectorClock& host_clock) {
  const auto lane = std::ranges::find(lanes_, access.work.lane,
                                      [](const auto& known) { return known.front().work.lane; });
  if (lane == lanes_.end()) {
    // Most buffers are written once and read a few times.
    constexpr std::size_t kUsualAccesses = 4;
    lanes_.emplace_back().reserve(kUsualAccesses);
    lanes_.back().push_back(access);
    return;
  }
  // Forgetting only when the list is full keeps the cost of an access constant.
  if (lane->size() == lane->capacity()) {
    std::erase_if(*lane, [&](const Access& old) { return old.work.precedes(host_clock); });
    lane->reserve(2 * lane->size());
  }
  lane->push_back(access);
}

}  // namespace shardsim::sim::runtime
