#include "shardsim/runtime/simt/shared_memory.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/index.h"

namespace shardsim::sim::simt {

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

}  // namespace shardsim::sim::simt
