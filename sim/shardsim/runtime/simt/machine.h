#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "shardsim/core/random.h"
#include "shardsim/kernels/cuda/grid.h"

// What an emulated kernel calls. A call that a GPU would not forgive throws KernelFault.
namespace shardsim::sim::simt {

using Access = MemoryAccess;

struct Dim3 {
  unsigned x = 0;
  unsigned y = 0;
  unsigned z = 0;
};

// CUDA's built-in variables, as the running thread sees them.
inline constinit thread_local Dim3 threadIdx;
inline constinit thread_local Dim3 blockIdx;
inline constinit thread_local Dim3 blockDim;
inline constinit thread_local Dim3 gridDim;

/// Calls `kernel` once for each thread of the grid, in an order drawn from `order`.
void run_grid(const char* name, Grid grid, Random order, const std::function<void()>& kernel);

enum class WarpOperation : std::uint8_t {
  Sync,
  Shuffle,
  ShuffleUp,
  ShuffleDown,
  ShuffleXor,
  Ballot,
  MatchAny,
};

struct WarpCall {
  WarpOperation operation = WarpOperation::Sync;
  unsigned mask = 0;
  std::uint64_t value = 0;
  int operand = 0;
  int width = kWarpSize;
  int line = 0;
};

template <typename Visit>
void for_each_lane(unsigned mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

/// Waits for the lanes of the mask, and returns this lane's result.
std::uint64_t meet_warp(const WarpCall& call);
void meet_block(int line);
/// Now and then lets other threads go first.
void maybe_pause();

[[nodiscard]] const char* verb_of(Access access);

struct SharedArray {
  const void* data = nullptr;
  int size = 0;
  std::size_t element_bytes = 0;
};

/// Needed before a span reaches the array.
void declare_shared(const SharedArray& array);
void access_shared(const SharedArray& array, std::int64_t index, Access access);

/// An access of `count` elements from `index`, in a span of `size`.
struct SpanAccess {
  std::uintptr_t address = 0;
  std::size_t size_bytes = 0;
  std::size_t alignment_bytes = 0;
  std::int64_t size = 0;
  std::int64_t index = 0;
  int count = 0;
  Access kind = Access::Load;
};

struct AddressRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool is_writable = false;

  [[nodiscard]] bool allows(std::uintptr_t address, std::size_t size_bytes, bool writes) const {
    return address >= begin && address + size_bytes <= end && (!writes || is_writable);
  }
};

/// Allocations that this launch has been seen to use, by a few bits of an address in them.
inline constinit thread_local std::array<AddressRange, 256> seen_allocations;

[[nodiscard]] inline AddressRange& seen_allocation(std::uintptr_t address) {
  return seen_allocations[((address >> 6U) ^ (address >> 14U)) % 256];
}

/// The last plain store to an address in global memory. Addresses share entries, so
/// a large launch forgets some, and may hide a race but never shows a false one.
struct GlobalStore {
  std::uintptr_t address = 0;
  std::uint64_t time = 0;  ///< In barriers and blocks.
  int thread = 0;
};
inline constinit thread_local std::array<GlobalStore, 2048> global_stores;

[[nodiscard]] inline GlobalStore& global_store(std::uintptr_t address) {
  return global_stores[((address >> 2U) ^ (address >> 13U)) % 2048];
}

/// For a store, or another access to the address of a `global_store`.
void access_global(std::uintptr_t address, std::int64_t index, Access access);

/// The slow path, for an access that is wrong or is outside `seen_allocation`.
void examine(const SpanAccess& access);
[[noreturn]] void fail_part(std::int64_t size, std::int64_t begin, std::int64_t count);

/// The memory of every emulated GPU is the host's, under addresses that have this bit set. No such
/// address is mapped, so host code that uses one faults, as it would on a real GPU's.
inline constexpr std::uintptr_t kDeviceAddressBit = std::uintptr_t{1} << 55U;

/// Where a command finds the bytes. Any other address is its own.
template <typename T>
[[nodiscard]] T* reach(T* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(address) & ~kDeviceAddressBit);
}

/// Blocks are on record, so that a kernel that is handed an address outside them fails.
[[nodiscard]] std::byte* allocate_device(std::size_t size_bytes);
void free_device(std::byte* data, std::size_t size_bytes);

/// Gets the start and the label of a block that a command is about to use, and may throw.
using BlockGuard = void (*)(const std::byte* data, const char* label, bool writes);
/// Does nothing unless the block is on record.
void guard_block(const std::byte* data, const char* label, BlockGuard guard);

/// The block that has all of these bytes, once its guard has allowed the use.
[[nodiscard]] std::optional<AddressRange> find_allocation(std::uintptr_t address,
                                                          std::size_t size_bytes, bool writes);

}  // namespace shardsim::sim::simt
