#pragma once

// CUDA's language, for a plain C++ compiler. Included before a .cu or .cuh file, it puts that
// file's kernels in shardsim::on_emulator; kernels/cuda/prelude.cuh is its counterpart for nvcc.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "shardsim/core/half.h"
#include "shardsim/device/gpu.h"
#include "shardsim/runtime/simt/machine.h"

#define SHARDSIM_GPU on_emulator
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// A host thread runs one block at a time.
#define __shared__ static thread_local

namespace shardsim::on_emulator {

using sim::simt::blockDim;
using sim::simt::blockIdx;
using sim::simt::gridDim;
using sim::simt::threadIdx;

inline float widen_fp16(std::uint16_t half) { return from_fp16(half); }
inline std::uint16_t narrow_fp16(float value) { return to_fp16(value); }

namespace backend {

using sim::simt::reach;
using sim::simt::WarpOperation;

template <typename T>
void check_span(const T* data, std::int64_t size, std::int64_t index, int count,
                MemoryAccess access) {
  if (access == MemoryAccess::Atomic) sim::simt::maybe_pause();
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data) + index * sizeof(T);
  const std::size_t size_bytes = sizeof(T) * count;
  const std::size_t alignment = count == 1 ? alignof(T) : size_bytes;
  const sim::simt::AddressRange& seen = sim::simt::seen_allocation(address);
  if (index < 0 || index > size - count || address % alignment != 0 ||
      !seen.allows(address, size_bytes, access != MemoryAccess::Load)) [[unlikely]] {
    sim::simt::examine({address, size_bytes, alignment, size, index, count, access});
  }
  if (access == MemoryAccess::Store || sim::simt::global_store(address).address == address)
    sim::simt::access_global(address, index, access);
}

inline void check_part(std::int64_t size, std::int64_t begin, std::int64_t count) {
  if (begin < 0 || count < 0 || begin > size - count) sim::simt::fail_part(size, begin, count);
}

template <typename T>
void check_shared(const T* array, int size, std::int64_t index, MemoryAccess access) {
  sim::simt::access_shared({array, size, sizeof(T)}, index, access);
}
template <typename T>
void declare_shared(const T* array, int size) {
  sim::simt::declare_shared({array, size, sizeof(T)});
}

template <typename Wide>
Wide load_as(const void* from) {
  Wide value;
  std::memcpy(&value, from, sizeof(Wide));
  return value;
}
template <typename Wide>
void store_as(void* to, const Wide& value) {
  std::memcpy(to, &value, sizeof(Wide));
}

// Threads change places only where they call the machine, so these need no lock.
template <typename T>
T atomic_add(T* at, T value) {
  using Bits = std::make_unsigned_t<T>;
  return std::exchange(*at, static_cast<T>(static_cast<Bits>(*at) + static_cast<Bits>(value)));
}
template <typename T>
T atomic_or(T* at, T value) {
  return std::exchange(*at, *at | value);
}
template <typename T>
T atomic_compare_exchange(T* at, T expected, T value) {
  return *at == expected ? std::exchange(*at, value) : *at;
}
template <typename T>
T atomic_min(T* at, T value) {
  return std::exchange(*at, T{std::min(*at, value)});
}

template <typename T>
void publish(T* at, T value) {
  std::atomic_ref(*at).store(value, std::memory_order_release);
}

template <typename T>
std::uint64_t bits_of(T value) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4, "warps exchange 4 or 8 byte numbers");
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <typename T>
T shuffle(WarpOperation operation, unsigned mask, T value, int operand, int width, int line) {
  const std::uint64_t bits =
      sim::simt::meet_warp({operation, mask, bits_of(value), operand, width, line});
  return load_as<T>(&bits);
}

/// For what stands in for a library. These two require a queue that runs emulated kernels.
void run_command(GpuQueue& queue, std::function<void()> command);
void run_kernel(GpuQueue& queue, const char* name, Grid grid, const std::function<void()>& kernel);

template <typename... Parameters>
void start_kernel(GpuQueue& queue, const char* name, void (*kernel)(Parameters...), Grid grid,
                  std::type_identity_t<Parameters>... arguments) {
  run_kernel(queue, name, grid, [=] { kernel(arguments...); });
}

}  // namespace backend

inline void __syncthreads(int line = __builtin_LINE()) { sim::simt::meet_block(line); }
inline void __syncwarp(unsigned mask = kFullWarp, int line = __builtin_LINE()) {
  sim::simt::meet_warp({backend::WarpOperation::Sync, mask, 0, 0, kWarpSize, line});
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = kWarpSize,
              int line = __builtin_LINE()) {
  return backend::shuffle(backend::WarpOperation::Shuffle, mask, value, lane, width, line);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = kWarpSize,
                 int line = __builtin_LINE()) {
  return backend::shuffle(backend::WarpOperation::ShuffleUp, mask, value, static_cast<int>(delta),
                          width, line);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = kWarpSize,
                   int line = __builtin_LINE()) {
  return backend::shuffle(backend::WarpOperation::ShuffleDown, mask, value, static_cast<int>(delta),
                          width, line);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = kWarpSize,
                  int line = __builtin_LINE()) {
  return backend::shuffle(backend::WarpOperation::ShuffleXor, mask, value, lane_mask, width, line);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return backend::shuffle(backend::WarpOperation::Ballot, mask, static_cast<unsigned>(predicate), 0,
                          kWarpSize, line);
}
inline int __all_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return __ballot_sync(mask, predicate, line) == mask ? 1 : 0;
}
template <typename T>
unsigned __match_any_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  return static_cast<unsigned>(sim::simt::meet_warp(
      {backend::WarpOperation::MatchAny, mask, backend::bits_of(value), 0, kWarpSize, line}));
}

}  // namespace shardsim::on_emulator
