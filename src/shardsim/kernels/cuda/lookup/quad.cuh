#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "shardsim/kernels/cuda/span.cuh"

// Four consecutive columns: what one lane moves in one access, and computes on.
namespace shardsim::SHARDSIM_GPU::quads {

inline constexpr int kQuad = 4;
using Quad = Pack<float, kQuad>;

template <typename Function>
__device__ __forceinline__ Quad each(Function value_at) {
  return {{value_at(0), value_at(1), value_at(2), value_at(3)}};
}

// A float stands for four of itself.
__device__ __forceinline__ float column_of(float value, int /*i*/) { return value; }
__device__ __forceinline__ float column_of(const Quad& quad, int i) { return quad[i]; }

template <typename Other>
__device__ __forceinline__ Quad operator+(const Quad& a, const Other& b) {
  return each([&](int i) { return a[i] + column_of(b, i); });
}
__device__ __forceinline__ Quad operator-(const Quad& a, const Quad& b) {
  return each([&](int i) { return a[i] - b[i]; });
}
template <typename Other>
__device__ __forceinline__ Quad operator*(const Other& a, const Quad& b) {
  return each([&](int i) { return column_of(a, i) * b[i]; });
}
template <typename Other>
__device__ __forceinline__ Quad operator/(const Quad& a, const Other& b) {
  return each([&](int i) { return a[i] / column_of(b, i); });
}
__device__ __forceinline__ Quad root_of(const Quad& a) {
  return each([&](int i) { return std::sqrt(a[i]); });
}

__device__ __forceinline__ Quad as_floats(const Quad& quad) { return quad; }
__device__ __forceinline__ Quad as_floats(const Pack<std::uint16_t, kQuad>& halves) {
  return each([&](int i) { return widen_fp16(halves[i]); });
}

[[nodiscard]] constexpr std::int64_t units_covering(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit;
}

/// How many of the four columns from `column` on lie within `width`.
template <typename Integer>
__device__ __forceinline__ int columns_within(Integer width, Integer column) {
  return static_cast<int>(std::clamp<Integer>(width - column, 0, +kQuad));
}

/// Reads `count` values, and makes the rest zero. With `kWhole`, the caller knows that there are
/// four and that they are aligned; no branch then stands between one load and the next.
template <bool kWhole, typename T>
__device__ __forceinline__ auto load_as_known(Span<T> values, std::int64_t first, int count) {
  if constexpr (kWhole) {
    return values.template load_pack<kQuad>(first);
  } else {
    Pack<std::remove_const_t<T>, kQuad> pack{};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) pack[i] = values.load(first + i);
    }
    return pack;
  }
}

template <typename T>
__device__ __forceinline__ auto load_quad(Span<T> values, std::int64_t first, int count) {
  if (count == kQuad && values.template is_aligned<kQuad>(first)) {
    return load_as_known<true>(values, first, count);
  }
  return load_as_known<false>(values, first, count);
}

template <typename T>
__device__ __forceinline__ void store_quad(Span<T> values, std::int64_t first, int count,
                                           const Pack<T, kQuad>& pack) {
  if (count == kQuad && values.template is_aligned<kQuad>(first)) {
    return values.store_pack(first, pack);
  }
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) values.store(first + i, pack[i]);
  }
}

/// The last of `count` places whose start is at most `position`. Starts ascend, and the first one
/// is at most `position`.
template <typename StartOf>
__device__ __forceinline__ std::int64_t place_holding(std::int64_t position, std::int64_t count,
                                                      StartOf start_of) {
  std::int64_t place = 0;
  while (count > 1) {
    const std::int64_t half = count / 2;
    if (start_of(place + half) <= position) place += half;
    count -= half;
  }
  return place;
}

/// How a thread finds its table or its move, when one launch serves many.
template <typename T>
__device__ __forceinline__ std::int64_t owner_of(std::int64_t position, Span<const T> owners,
                                                 std::int64_t T::*start) {
  return place_holding(position, owners.size(), [&](std::int64_t i) { return owners[i].*start; });
}

}  // namespace shardsim::SHARDSIM_GPU::quads
