#pragma once

// What differs between the two compilations of a kernel. This is nvcc's side. Any other compiler
// must have been given the same names before it gets here, in another namespace: everything in a
// .cu or .cuh file lies in shardsim::SHARDSIM_GPU, so that one program can hold both.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shardsim/device/gpu.h"
#include "shardsim/kernels/cuda/grid.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>

#include "shardsim/device/cuda/status.h"

#define SHARDSIM_GPU on_cuda

namespace shardsim::on_cuda {

__device__ __forceinline__ float widen_fp16(std::uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

__device__ __forceinline__ std::uint16_t narrow_fp16(float value) {
  std::uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

namespace backend {

// Hooks for a compilation that checks. Here they cost nothing.
template <typename T>
__device__ __forceinline__ T* reach(T* address) {
  return address;
}
template <typename T>
__device__ __forceinline__ void check_span(const T*, std::int64_t, std::int64_t, int,
                                           MemoryAccess) {}
__host__ __device__ __forceinline__ void check_part(std::int64_t, std::int64_t, std::int64_t) {}
template <typename T>
__device__ __forceinline__ void check_shared(const T*, int, std::int64_t, MemoryAccess) {}
__device__ __forceinline__ void declare_shared(const void*, int) {}

/// One access as wide as `Wide`.
template <typename Wide>
__device__ __forceinline__ Wide load_as(const void* from) {
  return *static_cast<const Wide*>(from);
}
template <typename Wide>
__device__ __forceinline__ void store_as(void* to, const Wide& value) {
  *static_cast<Wide*>(to) = value;
}

// CUDA's atomics are declared for int and long long, and std::int64_t is long.
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
template <typename T>
using Ordered = std::conditional_t<std::is_signed_v<T>, std::make_signed_t<Bits<T>>, Bits<T>>;

template <typename T>
__device__ __forceinline__ T atomic_add(T* at, T value) {
  return static_cast<T>(atomicAdd(reinterpret_cast<Bits<T>*>(at), static_cast<Bits<T>>(value)));
}
template <typename T>
__device__ __forceinline__ T atomic_or(T* at, T value) {
  return static_cast<T>(atomicOr(reinterpret_cast<Bits<T>*>(at), static_cast<Bits<T>>(value)));
}
template <typename T>
__device__ __forceinline__ T atomic_compare_exchange(T* at, T expected, T value) {
  return static_cast<T>(atomicCAS(reinterpret_cast<Bits<T>*>(at), static_cast<Bits<T>>(expected),
                                  static_cast<Bits<T>>(value)));
}
template <typename T>
__device__ __forceinline__ T atomic_min(T* at, T value) {
  return atomicMin(reinterpret_cast<Ordered<T>*>(at), static_cast<Ordered<T>>(value));
}

/// Stores to host memory, after all that this thread has stored so far.
template <typename T>
__device__ __forceinline__ void publish(T* at, T value) {
  __threadfence_system();
  *static_cast<volatile T*>(at) = value;
}

template <typename... Parameters>
void start_kernel(GpuQueue& queue, const char* name, void (*kernel)(Parameters...), Grid grid,
                  std::type_identity_t<Parameters>... arguments) {
  void* addresses[] = {&arguments..., nullptr};
  require_cuda(
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                       dim3(static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.rows)),
                       dim3(static_cast<unsigned>(grid.threads)), addresses, 0,
                       static_cast<cudaStream_t>(queue.native())),
      name);
}

}  // namespace backend
}  // namespace shardsim::on_cuda

#elif !defined(SHARDSIM_GPU)
#error "Kernels need nvcc, or a prelude that stands in for it."
#endif
