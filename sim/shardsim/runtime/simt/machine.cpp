#include "shardsim/runtime/simt/machine.h"

#include <fmt/core.h>

#include <map>
#include <mutex>
#include <new>
#include <numeric>

#include "shardsim/core/error.h"
#include "shardsim/runtime/simt/block_runner.h"

namespace shardsim::sim::simt {
namespace {

/// Null outside a kernel.
constinit thread_local BlockRunner* running_block = nullptr;

/// The last few allocations that this launch found, since `seen_allocation` misses on each new
/// line.
constinit thread_local std::array<AddressRange, 16> found_allocations;
constinit thread_local std::size_t found_count = 0;

BlockRunner& calling_block() {
  if (running_block == nullptr) throw InvariantError("host code did what only a kernel may do");
  return *running_block;
}

class RecordedMemory {
 public:
  std::optional<AddressRange> find(std::uintptr_t address, std::size_t size_bytes, bool writes) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_by_end_.upper_bound(address);
    if (found == blocks_by_end_.end()) return std::nullopt;
    const auto& [end, block] = *found;
    const auto begin = reinterpret_cast<std::uintptr_t>(block.data);
    if (address < begin || size_bytes > end - address) return std::nullopt;
    if (block.guard != nullptr) block.guard(block.data, block.label, writes);
    return AddressRange{begin, end, writes || block.guard == nullptr};
  }

  void guard(const std::byte* data, const char* label, BlockGuard guard) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_by_end_.upper_bound(reinterpret_cast<std::uintptr_t>(data));
    if (found != blocks_by_end_.end() && found->second.data == data)
      found->second = {data, label, guard};
  }

  std::byte* allocate(std::size_t size_bytes) {
    void* const data = ::operator new(size_bytes, kAlignment);
    const std::uintptr_t begin = reinterpret_cast<std::uintptr_t>(data) | kDeviceAddressBit;
    auto* const tagged = reinterpret_cast<std::byte*>(begin);  // NOLINT(performance-no-int-to-ptr)
    const std::lock_guard lock(mutex_);
    blocks_by_end_[begin + size_bytes] = {tagged};
    return tagged;
  }

  void free(std::byte* data, std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    blocks_by_end_.erase(reinterpret_cast<std::uintptr_t>(data) + size_bytes);
    ::operator delete(reach(data), kAlignment);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Entry {
    const std::byte* data = nullptr;
    const char* label = "";
    BlockGuard guard = nullptr;
  };

  std::mutex mutex_;
  std::map<std::uintptr_t, Entry> blocks_by_end_;
};

RecordedMemory& recorded_memory() {
  // Never destroyed, since a static tensor may outlive any other static.
  static auto& memory = *new RecordedMemory;
  return memory;
}

}  // namespace

void run_grid(const char* name, Grid grid, Random order, const std::function<void()>& kernel) {
  SHARDSIM_ASSERT(running_block == nullptr);
  thread_local BlockRunner runner;
  struct Running {
    Running() { running_block = &runner; }
    // Memory may be freed between launches, and the host may not use a Span. Inlined, this loses
    // its first store on the path of an exception, to a fault of GCC 12.2.
    [[gnu::noinline]] ~Running() {
      running_block = nullptr;
      seen_allocations.fill({});
      found_allocations.fill({});
    }
  } const running;

  runner.shared().start_launch();
  gridDim = {static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.rows), 1};
  blockDim = {static_cast<unsigned>(grid.threads), 1, 1};
  // Steps of a size that is coprime to the count visit every block once.
  const std::int64_t count = grid.blocks * grid.rows;
  std::int64_t step = 1 + order.at(-1).below(count);
  while (std::gcd(step, count) != 1) ++step;
  std::int64_t block = order.at(-2).below(count);
  for (std::int64_t i = 0; i < count; ++i, block = (block + step) % count) {
    blockIdx = {static_cast<unsigned>(block % grid.blocks),
                static_cast<unsigned>(block / grid.blocks), 0};
    runner.run(name, kernel, order.at(block));
  }
}

std::uint64_t meet_warp(const WarpCall& call) { return calling_block().meet_warp(call); }
void meet_block(int line) { calling_block().meet_block(line); }
void maybe_pause() { calling_block().maybe_pause(); }

void declare_shared(const SharedArray& array) { calling_block().shared().declare(array); }

void access_shared(const SharedArray& array, std::int64_t index, Access access) {
  BlockRunner& block = calling_block();
  if (const auto fault = block.shared().note(static_cast<int>(threadIdx.x), array, index, access)) {
    const bool is_within = 0 <= index && index < array.size;
    block.fail(is_within ? KernelFault::Kind::Order : KernelFault::Kind::Access, *fault);
  }
}

void access_global(std::uintptr_t address, std::int64_t index, Access access) {
  if ((address & kDeviceAddressBit) == 0) return;
  BlockRunner& block = calling_block();
  const auto thread = static_cast<int>(threadIdx.x);
  GlobalStore& last = global_store(address);
  if (last.address == address && !block.shared().follows(last, thread)) {
    block.fail(KernelFault::Kind::Order,
               fmt::format("global-memory race: it {} element {} of a span, which another thread "
                           "writes with no barrier in between",
                           verb_of(access), index));
  }
  if (access == Access::Store) last = {address, block.shared().time(), thread};
}

void examine(const SpanAccess& access) {
  BlockRunner& block = calling_block();
  const auto action = [&] {
    const std::string elements =
        access.count == 1 ? fmt::format("element {}", access.index)
                          : fmt::format("{} elements from element {}", access.count, access.index);
    return fmt::format("it {} {} of a span of {}", verb_of(access.kind), elements, access.size);
  };
  if (access.index < 0 || access.index > access.size - access.count) {
    block.fail(KernelFault::Kind::Access, "out-of-bounds access: " + action());
  }
  if (const std::size_t excess = access.address % access.alignment_bytes; excess != 0) {
    block.fail(KernelFault::Kind::Access,
               fmt::format("misaligned access: {}, {} bytes past a multiple of {}", action(),
                           excess, access.alignment_bytes));
  }
  for (const AddressRange& found : found_allocations) {
    if (!found.allows(access.address, access.size_bytes, access.kind != Access::Load)) continue;
    seen_allocation(access.address) = found;
    return;
  }
  if (const auto element = block.shared().find(access.address)) {
    for (std::size_t i = 0; i * element->array.element_bytes < access.size_bytes; ++i) {
      access_shared(element->array, element->index + static_cast<std::int64_t>(i), access.kind);
    }
    return;
  }
  const std::optional<AddressRange> allocation =
      find_allocation(access.address, access.size_bytes, access.kind != Access::Load);
  if (!allocation) {
    block.fail(KernelFault::Kind::Access,
               fmt::format("out-of-bounds access: {}, which is not in the GPU's memory", action()));
  }
  seen_allocation(access.address) = *allocation;
  found_allocations[found_count++ % found_allocations.size()] = *allocation;
}

void fail_part(std::int64_t size, std::int64_t begin, std::int64_t count) {
  const std::string cause =
      fmt::format("{} elements from element {} are not within a span of {}", count, begin, size);
  if (running_block != nullptr)
    running_block->fail(KernelFault::Kind::Access, "out-of-bounds access: " + cause);
  throw ShapeError(cause);
}

std::byte* allocate_device(std::size_t size_bytes) {
  return recorded_memory().allocate(size_bytes);
}

void free_device(std::byte* data, std::size_t size_bytes) {
  recorded_memory().free(data, size_bytes);
}

void guard_block(const std::byte* data, const char* label, BlockGuard guard) {
  recorded_memory().guard(data, label, guard);
}

std::optional<AddressRange> find_allocation(std::uintptr_t address, std::size_t size_bytes,
                                            bool writes) {
  return recorded_memory().find(address, size_bytes, writes);
}

}  // namespace shardsim::sim::simt
