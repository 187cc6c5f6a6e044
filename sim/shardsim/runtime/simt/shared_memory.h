#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/runtime/simt/machine.h"

namespace shardsim::sim::simt {

/// Judges a block's accesses to shared memory by the barriers between them, not by the order in
/// which they ran, so one schedule finds a race that any schedule has.
class SharedMemory {
 public:
  /// An element, as an address in some array names it.
  struct Element {
    SharedArray array;
    std::int64_t index = 0;
  };

  void start_block(int thread_count);
  void note_block_barrier() { barrier_time_ = ++time_; }
  void note_warp_barrier(int warp, unsigned mask);

  /// Lets `find` know of the array.
  void declare(const SharedArray& array) { static_cast<void>(shadow_of(array)); }
  [[nodiscard]] std::optional<Element> find(std::uintptr_t address) const;
  /// What is wrong with the access, if anything.
  [[nodiscard]] std::optional<std::string> note(int thread, const SharedArray& array,
                                                std::int64_t index, Access access);

 private:
  // Time counts barriers, and never restarts, so that nothing needs clearing between blocks.
  using Time = std::uint64_t;

  struct Stamp {
    Time time = 0;
    int thread = 0;
  };
  struct Cell {
    Stamp store;
    std::vector<Stamp> loads;  ///< Since the store, as are the atomics.
    std::vector<Stamp> atomics;
  };
  struct Shadow {
    SharedArray array;
    std::vector<Cell> cells;
  };

  Shadow& shadow_of(const SharedArray& array);
  [[nodiscard]] bool precedes(Stamp earlier, int thread) const;
  [[nodiscard]] const Stamp* unordered_among(const std::vector<Stamp>& stamps, int thread) const;
  void add(std::vector<Stamp>& stamps, int thread) const;

  std::vector<Shadow> shadows_;
  Time time_ = 0;
  Time block_time_ = 0;
  Time barrier_time_ = 0;
  std::array<Time, 32> whole_warp_times_{};
  /// By thread and lane: what that lane did before this time precedes what the thread does next.
  std::vector<std::array<Time, kWarpSize>> lane_times_;
};

}  // namespace shardsim::sim::simt
