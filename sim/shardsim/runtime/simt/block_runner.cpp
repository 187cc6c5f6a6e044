#include "shardsim/runtime/simt/block_runner.h"

#include <alloca.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "shardsim/core/index.h"

namespace shardsim::sim::simt {
namespace {

/// Unwinds a waiting thread of a block that has failed.
struct BlockAbandoned {};

// What a shuffle gives for a lane that takes no part: a NaN, or a number far out of range.
constexpr std::uint64_t kUndefinedValue = 0xfffa'fffa'fffa'fffa;

unsigned bit_of(int lane) { return 1U << static_cast<unsigned>(lane); }

const char* name_of_operation(WarpOperation operation) {
  if (operation == WarpOperation::Sync) return "warp barrier";
  const bool is_vote = operation == WarpOperation::Ballot || operation == WarpOperation::MatchAny;
  return is_vote ? "vote" : "shuffle";
}

// A warp is cut into groups of `width` lanes. A lane whose source would be beyond its group keeps
// its own value, except that an exclusive or may reach an earlier group.
int source_lane(const WarpCall& call, int lane) {
  const int first = lane & -call.width;
  const int operand = call.operand & (kWarpSize - 1);
  if (call.operation == WarpOperation::Shuffle) return first + (operand & (call.width - 1));
  if (call.operation == WarpOperation::ShuffleUp) {
    return lane - operand < first ? lane : lane - operand;
  }
  const int source = call.operation == WarpOperation::ShuffleDown ? lane + operand : lane ^ operand;
  return source >= first + call.width ? lane : source;
}

}  // namespace

const char* verb_of(Access access) {
  if (access == Access::Atomic) return "atomically updates";
  return access == Access::Load ? "reads" : "writes";
}

void SharedMemory::start_block(int thread_count) {
  block_time_ = barrier_time_ = ++time_;
  if (count_of(lane_times_) < thread_count) lane_times_.resize(thread_count);
}

void SharedMemory::note_warp_barrier(int warp, unsigned mask) {
  ++time_;
  if (mask == kFullWarp) {
    whole_warp_times_[warp] = time_;
    return;
  }
  std::array<Time, kWarpSize> joined{};
  for_each_lane(mask, [&](int lane) {
    const auto& known = lane_times_[warp * kWarpSize + lane];
    for (int other = 0; other < kWarpSize; ++other) {
      joined[other] = std::max(joined[other], known[other]);
    }
    joined[lane] = time_;
  });
  for_each_lane(mask, [&](int lane) { lane_times_[warp * kWarpSize + lane] = joined; });
}

std::optional<SharedMemory::Element> SharedMemory::find(std::uintptr_t address) const {
  for (const Shadow& shadow : shadows_) {
    const std::size_t offset_bytes = address - reinterpret_cast<std::uintptr_t>(shadow.array.data);
    if (offset_bytes >= shadow.array.size * shadow.array.element_bytes) continue;
    return Element{shadow.array,
                   static_cast<std::int64_t>(offset_bytes / shadow.array.element_bytes)};
  }
  return std::nullopt;
}

std::optional<std::string> SharedMemory::note(int thread, const SharedArray& array,
                                              std::int64_t index, Access access) {
  const auto action = [&] {
    return fmt::format("{} element {} of a shared array of {}", verb_of(access), index, array.size);
  };
  if (index < 0 || index >= array.size) return "out-of-bounds access: it " + action();
  Cell& cell = shadow_of(array).cells[index];
  const auto race = [&](const Stamp& other, Access other_access) {
    return fmt::format("shared-memory race: it {}, which thread {} {} with no barrier in between",
                       action(), other.thread, verb_of(other_access));
  };
  if (!precedes(cell.store, thread)) return race(cell.store, Access::Store);
  if (access != Access::Load) {
    if (const Stamp* load = unordered_among(cell.loads, thread)) return race(*load, Access::Load);
  }
  if (access != Access::Atomic) {
    if (const Stamp* atomic = unordered_among(cell.atomics, thread)) {
      return race(*atomic, Access::Atomic);
    }
  }
  if (access == Access::Store) {
    cell.store = {time_, thread};
    cell.loads.clear();
    cell.atomics.clear();
  } else if (cell.store.time < block_time_) {
    return fmt::format("read of unset shared memory: it {}, which the block has not written",
                       action());
  } else {
    add(access == Access::Load ? cell.loads : cell.atomics, thread);
  }
  return std::nullopt;
}

SharedMemory::Shadow& SharedMemory::shadow_of(const SharedArray& array) {
  for (Shadow& shadow : shadows_) {
    if (shadow.array.data == array.data) return shadow;
  }
  return shadows_.emplace_back(Shadow{array, std::vector<Cell>(array.size)});
}

bool SharedMemory::precedes(Stamp earlier, int thread) const {
  if (earlier.time < barrier_time_ || earlier.thread == thread) return true;
  const int warp = thread / kWarpSize;
  return earlier.thread / kWarpSize == warp &&
         (earlier.time < whole_warp_times_[warp] ||
          earlier.time < lane_times_[thread][earlier.thread % kWarpSize]);
}

const SharedMemory::Stamp* SharedMemory::unordered_among(const std::vector<Stamp>& stamps,
                                                         int thread) const {
  const auto found =
      std::ranges::find_if(stamps, [&](const Stamp& stamp) { return !precedes(stamp, thread); });
  return found == stamps.end() ? nullptr : &*found;
}

void SharedMemory::add(std::vector<Stamp>& stamps, int thread) const {
  if (!stamps.empty() && stamps.back().time < barrier_time_) stamps.clear();
  if (!stamps.empty() && stamps.back().thread == thread) stamps.pop_back();
  stamps.push_back({time_, thread});
}

// Making a fiber now has the thread's pool of stacks outlive this object.
BlockRunner::BlockRunner() { idle_fibers_.push_back(&idle_fiber()); }

BlockRunner::~BlockRunner() {
  is_closing_ = true;
  for (const auto& fiber : fibers_) fiber->resume();
}

void BlockRunner::run(const char* name, const std::function<void()>& kernel, Random order) {
  name_ = name;
  kernel_ = &kernel;
  order_ = order;
  const auto thread_count = static_cast<int>(blockDim.x);
  threads_.resize(thread_count);
  warp_order_.resize((thread_count + kWarpSize - 1) / kWarpSize);
  std::iota(warp_order_.begin(), warp_order_.end(), 0);
  for (const int warp : warp_order_) {
    const unsigned lanes = kFullWarp >> std::max((warp + 1) * kWarpSize - thread_count, 0);
    warps_[warp] = {.present = lanes, .ready = lanes};
  }
  ended_count_ = barrier_count_ = 0;
  shared_.start_block(thread_count);
  shuffle_warps();
  try {
    run_threads();
  } catch (...) {
    error_ = std::current_exception();
  }
  if (!error_) return;
  unwind_threads();
  std::rethrow_exception(std::exchange(error_, nullptr));
}

void BlockRunner::run_threads() {
  for (next_ = pick(); next_ != kNobody && !error_;) {
    threadIdx.x = next_;
    runtime::Fiber* const fiber = threads_[next_].fiber;
    (fiber != nullptr ? *fiber : idle_fiber()).resume();
  }
  if (!error_ && ended_count_ < count_of(threads_)) fail_as_stuck();
}

void BlockRunner::unwind_threads() {
  for (std::size_t thread = 0; thread < threads_.size(); ++thread) {
    threadIdx.x = thread;
    if (threads_[thread].fiber != nullptr) threads_[thread].fiber->resume();
  }
}

runtime::Fiber& BlockRunner::idle_fiber() {
  if (idle_fibers_.empty()) {
    return *fibers_.emplace_back(
        std::make_unique<runtime::Fiber>([this, index = fibers_.size()] { serve(index); }));
  }
  runtime::Fiber* const fiber = idle_fibers_.back();
  idle_fibers_.pop_back();
  return *fiber;
}

void BlockRunner::serve(std::size_t fiber_index) {
  // Stacks all start at a page's end, so without this their frames would fight for one cache set.
  static_cast<volatile char*>(alloca(fiber_index % 32 * 384 + 1))[0] = 0;
  runtime::Fiber& fiber = *fibers_[fiber_index];
  while (!is_closing_) {
    Thread& thread = threads_[threadIdx.x];
    thread.fiber = &fiber;
    try {
      (*kernel_)();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
    thread.fiber = nullptr;
    ++ended_count_;
    next_ = error_ ? kNobody : pick();
    if (next_ != kNobody && threads_[next_].fiber == nullptr) {
      threadIdx.x = next_;
      continue;
    }
    idle_fibers_.push_back(&fiber);
    fiber.suspend();
  }
}

int BlockRunner::pick() {
  // Paused lanes become ready as their warp's turn ends, so it can take two rounds to find one.
  for (std::size_t left = 2 * warp_order_.size(); left > 0; --left) {
    const int index = warp_order_[turn_];
    Warp& warp = warps_[index];
    if (warp.ready != 0) {
      const unsigned turned = std::rotr(warp.ready, first_lane_);
      const int offset = lanes_descend_ ? 31 - std::countl_zero(turned) : std::countr_zero(turned);
      const int lane = (first_lane_ + offset) & (kWarpSize - 1);
      warp.ready &= ~bit_of(lane);
      return index * kWarpSize + lane;
    }
    warp.ready = std::exchange(warp.paused, 0);
    if (++turn_ == warp_order_.size()) turn_ = 0;
  }
  return kNobody;
}

void BlockRunner::shuffle_warps() {
  order_ = order_.at(0);
  for (std::int64_t i = 1; i < count_of(warp_order_); ++i) {
    std::swap(warp_order_[i], warp_order_[order_.at(i).below(i + 1)]);
  }
  turn_ = 0;
  first_lane_ = static_cast<int>(order_.below(kWarpSize));
  lanes_descend_ = order_.bits() % 2 == 1;
}

void BlockRunner::suspend() {
  const auto own = static_cast<int>(threadIdx.x);
  next_ = pick();
  if (next_ == own) return;
  threads_[own].fiber->suspend();
  if (error_) throw BlockAbandoned();
}

void BlockRunner::maybe_pause() {
  order_ = order_.at(0);
  if (order_.below(4) != 0) return;
  warps_[threadIdx.x / kWarpSize].paused |= bit_of(static_cast<int>(threadIdx.x % kWarpSize));
  suspend();
}

std::uint64_t BlockRunner::meet_warp(const WarpCall& call) {
  const auto own = static_cast<int>(threadIdx.x);
  const int index = own / kWarpSize;
  const unsigned own_bit = bit_of(own % kWarpSize);
  if ((call.mask & own_bit) == 0) {
    fail(KernelFault::Kind::Divergence,
         fmt::format("illegal {} at line {}: its mask {:#010x} leaves out the caller",
                     name_of_operation(call.operation), call.line, call.mask));
  }
  if (call.width < 1 || call.width > kWarpSize || (call.width & (call.width - 1)) != 0) {
    fail(KernelFault::Kind::Divergence,
         fmt::format("illegal shuffle at line {}: its width {} is not a power of 2 up to 32",
                     call.line, call.width));
  }
  Thread& thread = threads_[own];
  Warp& warp = warps_[index];
  thread.call = call;
  warp.rendezvous |= own_bit;
  bool is_complete = (warp.rendezvous & call.mask) == call.mask;
  if (is_complete) {
    // Some of them may be waiting for other lanes, and will come here afterwards.
    for_each_lane(call.mask, [&](int lane) {
      const WarpCall& other = threads_[index * kWarpSize + lane].call;
      is_complete = is_complete && other.mask == call.mask && other.operation == call.operation;
    });
  }
  if (is_complete) {
    complete_rendezvous(index, call.mask);
    warp.rendezvous &= ~call.mask;
    warp.ready |= call.mask & ~own_bit;
  } else {
    suspend();
  }
  return thread.result;
}

void BlockRunner::complete_rendezvous(int warp, unsigned mask) {
  Thread* const lanes = threads_.data() + std::ptrdiff_t{warp} * kWarpSize;
  const auto lanes_where = [&](auto holds) {
    unsigned found = 0;
    for_each_lane(mask,
                  [&](int lane) { found |= holds(lanes[lane].call.value) ? bit_of(lane) : 0; });
    return found;
  };
  const WarpOperation operation = threads_[threadIdx.x].call.operation;
  if (operation == WarpOperation::Sync) {
    shared_.note_warp_barrier(warp, mask);
  } else if (operation == WarpOperation::Ballot) {
    const unsigned ballot = lanes_where([](std::uint64_t value) { return value != 0; });
    for_each_lane(mask, [&](int lane) { lanes[lane].result = ballot; });
  } else if (operation == WarpOperation::MatchAny) {
    for_each_lane(mask, [&](int lane) {
      lanes[lane].result =
          lanes_where([&](std::uint64_t value) { return value == lanes[lane].call.value; });
    });
  } else {
    for_each_lane(mask, [&](int lane) {
      const int source = source_lane(lanes[lane].call, lane);
      lanes[lane].result =
          (mask & bit_of(source)) != 0 ? lanes[source].call.value : kUndefinedValue;
    });
  }
}

void BlockRunner::meet_block(int line) {
  if (barrier_count_ > 0 && line != barrier_line_) {
    fail(KernelFault::Kind::Divergence,
         fmt::format("divergent barrier: it is at the one at line {}, and others at line {}", line,
                     barrier_line_));
  }
  barrier_line_ = line;
  warps_[threadIdx.x / kWarpSize].at_barrier |= bit_of(static_cast<int>(threadIdx.x % kWarpSize));
  if (++barrier_count_ == count_of(threads_)) {
    barrier_count_ = 0;
    for (const int warp : warp_order_)
      warps_[warp].ready = std::exchange(warps_[warp].at_barrier, 0);
    shared_.note_block_barrier();
    shuffle_warps();
  }
  suspend();
}

void BlockRunner::fail(KernelFault::Kind kind, const std::string& cause) const {
  const std::string block =
      gridDim.y == 1 ? std::to_string(blockIdx.x) : fmt::format("({}, {})", blockIdx.x, blockIdx.y);
  throw KernelFault(
      fmt::format("kernel {}, block {}, thread {}: {}", name_, block, threadIdx.x, cause), kind);
}

void BlockRunner::fail_as_stuck() {
  const auto whereabouts = [&](int index, int lane) -> std::string {
    const Warp& warp = warps_[index];
    if ((warp.present & bit_of(lane)) == 0) return "is beyond the block";
    if ((warp.at_barrier & bit_of(lane)) != 0) {
      return fmt::format("waits at the barrier at line {}", barrier_line_);
    }
    if ((warp.rendezvous & bit_of(lane)) == 0) return "has returned";
    const WarpCall& call = threads_[index * kWarpSize + lane].call;
    return fmt::format("waits at the {} at line {} with mask {:#010x}",
                       name_of_operation(call.operation), call.line, call.mask);
  };
  const auto blame = [&](const char* what, int waiter, int absent) {
    threadIdx.x = waiter;
    fail(KernelFault::Kind::Divergence,
         fmt::format("divergent {}: it {}, but thread {} {}", what,
                     whereabouts(waiter / kWarpSize, waiter % kWarpSize), absent,
                     whereabouts(absent / kWarpSize, absent % kWarpSize)));
  };
  int waiter = kNobody;
  int absent = kNobody;
  for (int index = 0; index < count_of(warp_order_); ++index) {
    const Warp& warp = warps_[index];
    const int first = index * kWarpSize;
    if (warp.rendezvous != 0) {
      const int member = first + std::countr_zero(warp.rendezvous);
      const WarpCall& call = threads_[member].call;
      for_each_lane(call.mask, [&](int lane) {
        if ((warp.rendezvous & bit_of(lane)) == 0 ||
            threads_[first + lane].call.mask != call.mask ||
            threads_[first + lane].call.operation != call.operation) {
          blame(name_of_operation(call.operation), member, first + lane);
        }
      });
    }
    const unsigned away = warp.present & ~warp.at_barrier;
    if (waiter == kNobody && warp.at_barrier != 0)
      waiter = first + std::countr_zero(warp.at_barrier);
    if (absent == kNobody && away != 0) absent = first + std::countr_zero(away);
  }
  blame("barrier", waiter, absent);
  std::terminate();
}

}  // namespace shardsim::sim::simt
