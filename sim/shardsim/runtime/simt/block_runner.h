#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/runtime/fiber.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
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

  void start_launch() { launch_time_ = ++time_; }
  void start_block(int thread_count);
  void note_block_barrier() { barrier_time_ = ++time_; }
  void note_warp_barrier(int warp, unsigned mask);

  /// Lets `find` know of the array.
  void declare(const SharedArray& array) { static_cast<void>(shadow_of(array)); }
  [[nodiscard]] std::optional<Element> find(std::uintptr_t address) const;
  /// What is wrong with the access, if anything.
  [[nodiscard]] std::optional<std::string> note(int thread, const SharedArray& array,
                                                std::int64_t index, Access access);

  /// The same barriers order global memory, and nothing orders two blocks of a launch.
  [[nodiscard]] bool follows(const GlobalStore& store, int thread) const {
    return store.time < launch_time_ ||
           (store.time >= block_time_ && precedes({store.time, store.thread}, thread));
  }
  [[nodiscard]] std::uint64_t time() const { return time_; }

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
  Time launch_time_ = 0;
  Time block_time_ = 0;
  Time barrier_time_ = 0;
  std::array<Time, 32> whole_warp_times_{};
  /// By thread and lane: what that lane did before this time precedes what the thread does next.
  std::vector<std::array<Time, kWarpSize>> lane_times_;
};

/// Runs the threads of one block at a time. Each warp goes as far as it can before the next one
/// starts, which shows a missing barrier far more often than taking turns does. A thread takes a
/// fiber only while it is under way, so threads that never wait share one, with no switch.
class BlockRunner {
 public:
  BlockRunner();
  BlockRunner(const BlockRunner&) = delete;
  BlockRunner& operator=(const BlockRunner&) = delete;
  ~BlockRunner();

  /// Runs the block that `blockIdx` and `blockDim` describe.
  void run(const char* name, const std::function<void()>& kernel, Random order);

  // For the running thread.
  std::uint64_t meet_warp(const WarpCall& call);
  void meet_block(int line);
  void maybe_pause();
  [[nodiscard]] SharedMemory& shared() { return shared_; }
  [[noreturn]] void fail(KernelFault::Kind kind, const std::string& cause) const;

 private:
  static constexpr int kNobody = -1;

  struct Thread {
    runtime::Fiber* fiber = nullptr;
    WarpCall call;
    std::uint64_t result = 0;
  };
  /// Sets of lanes.
  struct Warp {
    unsigned present = 0;
    unsigned ready = 0;
    unsigned paused = 0;
    unsigned rendezvous = 0;
    unsigned at_barrier = 0;
  };

  void serve(std::size_t fiber_index);
  runtime::Fiber& idle_fiber();
  void run_threads();
  void unwind_threads();
  int pick();
  void shuffle_warps();
  void suspend();
  void complete_rendezvous(int warp, unsigned mask);
  [[noreturn]] void fail_as_stuck();

  const char* name_ = "";
  const std::function<void()>* kernel_ = nullptr;
  Random order_{0};
  std::vector<Thread> threads_;
  std::array<Warp, 32> warps_;
  std::vector<int> warp_order_;
  std::size_t turn_ = 0;
  int first_lane_ = 0;
  bool lanes_descend_ = false;
  int next_ = kNobody;
  int ended_count_ = 0;
  int barrier_count_ = 0;
  int barrier_line_ = 0;
  SharedMemory shared_;
  std::vector<std::unique_ptr<runtime::Fiber>> fibers_;
  std::vector<runtime::Fiber*> idle_fibers_;
  std::exception_ptr error_;
  bool is_closing_ = false;
};

}  // namespace shardsim::sim::simt
