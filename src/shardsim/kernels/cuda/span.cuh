#pragma once

#include <cstdint>
#include <type_traits>

#include "shardsim/kernels/cuda/prelude.cuh"

// How kernels reach memory and find their work. Under nvcc each access is a plain one.
namespace shardsim::SHARDSIM_GPU {

/// N values that move in one access, so their address must be a multiple of their size.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];

  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

/// An array in global or shared memory. Atomics are for 32- and 64-bit integers, and return the old
/// value.
template <typename T>
class Span {
 public:
  using Value = std::remove_const_t<T>;

  Span() = default;
  __host__ __device__ Span(T* data, std::int64_t size) : data_(data), size_(size) {}
  template <typename Mutable, typename = std::enable_if_t<std::is_same_v<const Mutable, T>>>
  __host__ __device__ Span(Span<Mutable> other) : data_(other.data()), size_(other.size()) {}

  __host__ __device__ T* data() const { return data_; }
  __host__ __device__ std::int64_t size() const { return size_; }
  __host__ __device__ bool empty() const { return size_ == 0; }
  __host__ __device__ Span part(std::int64_t begin, std::int64_t count) const {
    backend::check_part(size_, begin, count);
    return {data_ + begin, count};
  }
  /// Whether a pack of N may start at `i`.
  template <int N>
  __host__ __device__ bool is_aligned(std::int64_t i = 0) const {
    return (reinterpret_cast<std::uintptr_t>(data_) + i * sizeof(T)) % (sizeof(T) * N) == 0;
  }

  __device__ __forceinline__ Value load(std::int64_t i) const {
    return *at(i, 1, MemoryAccess::Load);
  }
  /// An element that stays in memory, so that each field takes a register only while it is used.
  __device__ __forceinline__ const Value& operator[](std::int64_t i) const {
    return *at(i, 1, MemoryAccess::Load);
  }
  __device__ __forceinline__ void store(std::int64_t i, const Value& value) const {
    *at(i, 1, MemoryAccess::Store) = value;
  }
  template <int N>
  __device__ __forceinline__ Pack<Value, N> load_pack(std::int64_t i) const {
    return backend::load_as<Pack<Value, N>>(at(i, N, MemoryAccess::Load));
  }
  template <int N>
  __device__ __forceinline__ void store_pack(std::int64_t i, const Pack<Value, N>& pack) const {
    backend::store_as(at(i, N, MemoryAccess::Store), pack);
  }

  __device__ Value atomic_add(std::int64_t i, Value value) const {
    return backend::atomic_add(integer_at(i), value);
  }
  __device__ Value atomic_min(std::int64_t i, Value value) const {
    return backend::atomic_min(integer_at(i), value);
  }
  __device__ Value atomic_or(std::int64_t i, Value value) const {
    return backend::atomic_or(integer_at(i), value);
  }
  __device__ Value atomic_compare_exchange(std::int64_t i, Value expected, Value value) const {
    return backend::atomic_compare_exchange(integer_at(i), expected, value);
  }

 private:
  __device__ __forceinline__ T* at(std::int64_t i, int count, MemoryAccess access) const {
    backend::check_span(data_, size_, i, count, access);
    return backend::reach(data_ + i);
  }
  __device__ __forceinline__ T* integer_at(std::int64_t i) const {
    static_assert(std::is_integral_v<T> && sizeof(T) >= 4, "a float sum would depend on timing");
    return at(i, 1, MemoryAccess::Atomic);
  }

  T* data_ = nullptr;
  std::int64_t size_ = 0;
};

/// An array in a block's shared memory: `__shared__ Shared<float, 256> tile;`. It starts unset.
template <typename T, int N>
class Shared {
 public:
  __device__ __forceinline__ Span<T> span() {
    backend::declare_shared(values_, N);
    return {values_, N};
  }
  __device__ __forceinline__ T load(std::int64_t i) const {
    backend::check_shared(values_, N, i, MemoryAccess::Load);
    return values_[i];
  }
  __device__ __forceinline__ void store(std::int64_t i, const T& value) {
    backend::check_shared(values_, N, i, MemoryAccess::Store);
    values_[i] = value;
  }
  __device__ T atomic_add(std::int64_t i, T value) {
    return backend::atomic_add(integer_at(i), value);
  }
  __device__ T atomic_min(std::int64_t i, T value) {
    return backend::atomic_min(integer_at(i), value);
  }

 private:
  __device__ __forceinline__ T* integer_at(std::int64_t i) {
    static_assert(std::is_integral_v<T> && sizeof(T) >= 4, "a float sum would depend on timing");
    backend::check_shared(values_, N, i, MemoryAccess::Atomic);
    return values_ + i;
  }

  alignas(16) T values_[N];
};

/// The numbers from `first` up to `limit`, `step` apart.
struct Strided {
  std::int64_t first;
  std::int64_t limit;
  std::int64_t step;

  __device__ __forceinline__ Strided begin() const { return *this; }
  __device__ __forceinline__ std::int64_t end() const { return limit; }
  __device__ __forceinline__ std::int64_t operator*() const { return first; }
  __device__ __forceinline__ void operator++() { first += step; }
  __device__ __forceinline__ bool operator!=(std::int64_t bound) const { return first < bound; }
};

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// The items, of `count`, that fall to this thread, warp or block when a row of the grid takes
// turns.
__device__ __forceinline__ Strided thread_items(std::int64_t count) {
  return {std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x, count,
          std::int64_t{gridDim.x} * blockDim.x};
}
__device__ __forceinline__ Strided warp_items(std::int64_t count) {
  const std::int64_t warps = blockDim.x / kWarpSize;
  return {blockIdx.x * warps + warp_index(), count, gridDim.x * warps};
}
__device__ __forceinline__ Strided block_items(std::int64_t count) {
  return {blockIdx.x, count, gridDim.x};
}

}  // namespace shardsim::SHARDSIM_GPU
