#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

// The order among one rank's work follows from its host's calls alone, so it is judged as work is
// enqueued: the verdict is the same under every schedule, and comes before the work can do harm.
namespace shardsim::sim::runtime {

/// For each stream of a rank, how much of it is known to have passed.
class VectorClock {
 public:
  [[nodiscard]] std::int64_t at(std::int32_t lane) const {
    return static_cast<std::size_t>(lane) < positions_.size() ? positions_[lane] : 0;
  }
  void advance(std::int32_t lane, std::int64_t position);
  void join(const VectorClock& other);

 private:
  std::vector<std::int64_t> positions_;
};

/// One work's place in its stream.
struct WorkStamp {
  std::int32_t lane = 0;
  std::int64_t position = 0;
  const char* label = "";
  std::int64_t step = -1;

  [[nodiscard]] bool precedes(const VectorClock& clock) const { return position <= clock.at(lane); }
};

struct Access {
  WorkStamp work;
  const char* buffer = "";
  std::size_t begin_byte = 0;
  std::size_t end_byte = 0;
  bool is_write = false;
};

/// The accesses to one buffer that later work could still race with.
class AccessHistory {
 public:
  /// An access that overlaps `access`, with a write among the two, and does not precede `clock`.
  [[nodiscard]] const Access* find_conflict(const Access& access, const VectorClock& clock) const;
  /// All later work runs after what `host_clock` has seen, so that is forgotten.
  void add(const Access& access, const VectorClock& host_clock);

  template <typename Visit>
  void for_each_latest(Visit visit) const {
    for (const std::vector<Access>& lane : lanes_) visit(lane.back());
  }

 private:
  std::vector<std::vector<Access>> lanes_;  ///< One stream's each, in its order; none is empty.
};

}  // namespace shardsim::sim::runtime
