// Loops over the columns of rows, built once for each SIMD target. None reads or writes past a row.

#if defined(SHARDSIM_FUSED_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDSIM_FUSED_ROWS_INL_H
#undef SHARDSIM_FUSED_ROWS_INL_H
#else
#define SHARDSIM_FUSED_ROWS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "shardsim/core/half.h"
#include "shardsim/core/index.h"
#include "shardsim/kernels/row_accessor.h"

// Highway's fp16 conversions follow IEEE 754 only where they are the chip's own.
#undef SHARDSIM_NATIVE_FP16
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
#define SHARDSIM_NATIVE_FP16 1
#else
#define SHARDSIM_NATIVE_FP16 0
#endif

HWY_BEFORE_NAMESPACE();
namespace shardsim::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Sums across columns behave as if every target had this many lanes.
inline constexpr std::int64_t kSumLanes = 16;
inline constexpr std::int64_t kCacheLineBytes = 64;

using Wide = hn::CappedTag<float, kSumLanes>;
using Quad = hn::CappedTag<float, 4>;
using Single = hn::CappedTag<float, 1>;

template <typename D>
inline constexpr auto kLanes = static_cast<std::int64_t>(hn::MaxLanes(D()));

template <typename D>
HWY_INLINE hn::Vec<D> load(D d, const float* from) {
  return hn::LoadU(d, from);
}

template <typename D>
HWY_INLINE hn::Vec<D> load(D d, const std::uint16_t* from) {
  const auto halves = hn::LoadU(hn::Rebind<std::uint16_t, D>(), from);
#if SHARDSIM_NATIVE_FP16
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), halves));
#else
  // The steps of from_fp16.
  const hn::RebindToSigned<D> di;
  const auto bits = hn::PromoteTo(di, halves);
  const auto sign = hn::ShiftLeft<31>(hn::ShiftRight<15>(bits));
  const auto magnitude = hn::ShiftLeft<13>(hn::And(bits, hn::Set(di, 0x7FFF)));
  const auto finite = hn::BitCast(di, hn::Mul(hn::BitCast(d, magnitude), hn::Set(d, 0x1p112F)));
  const auto other = hn::Or(magnitude, hn::Set(di, 0x7F800000));
  const auto is_finite = hn::Lt(magnitude, hn::Set(di, 0x0F800000));
  return hn::BitCast(d, hn::Or(sign, hn::IfThenElse(is_finite, finite, other)));
#endif
}

/// Calls `body(d, column)` for whole vectors, and then for each column that is left.
template <typename Body>
HWY_INLINE void for_columns(std::int64_t width, const Body& body) {
  std::int64_t c = 0;
  for (; c + kLanes<Wide> <= width; c += kLanes<Wide>) body(Wide(), c);
  if constexpr (kLanes<Wide> != 1) {
    for (; c < width; ++c) body(Single(), c);
  }
}

HWY_INLINE void widen_row(const std::uint16_t* from, std::int64_t width, float* to) {
  for_columns(width,
              [=](auto d, std::int64_t c) HWY_ATTR { hn::StoreU(load(d, from + c), d, to + c); });
}

HWY_INLINE void narrow_row(const float* from, std::int64_t width, std::uint16_t* to) {
#if SHARDSIM_NATIVE_FP16
  for_columns(width, [=](auto d, std::int64_t c) HWY_ATTR {
    const hn::Rebind<std::uint16_t, decltype(d)> du;
    const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, decltype(d)>(), load(d, from + c));
    hn::StoreU(hn::BitCast(du, halves), du, to + c);
  });
#else
  for (std::int64_t c = 0; c < width; ++c) to[c] = to_fp16(from[c]);
#endif
}

/// Asks for a row's first two lines. If it is read in one pass, the chip fetches the rest by
/// itself, and asking for them too takes buffers that other rows could be using.
template <typename T>
HWY_INLINE void prefetch_row(const T* row, std::int64_t width) {
  constexpr std::int64_t kPerLine = kCacheLineBytes / std::int64_t{sizeof(T)};
  hwy::Prefetch(row);
  if (width > kPerLine) hwy::Prefetch(row + kPerLine);
}

HWY_INLINE void prefetch_weights(const RowAccessor& store, std::int64_t slot, std::int64_t width) {
  if (store.fp16) return prefetch_row(store.weights_at<std::uint16_t>(slot), width);
  prefetch_row(store.weights_at<float>(slot), width);
}

/// The weights in place, or those of an fp16 store widened into `scratch`.
HWY_INLINE float* fp32_weights(const RowAccessor& store, std::int64_t slot, std::int64_t width,
                               float* scratch) {
  if (!store.fp16) return store.weights_at<float>(slot);
  widen_row(store.weights_at<std::uint16_t>(slot), width, scratch);
  return scratch;
}

/// Calls `body` with the width as a constant if it is a common one, and otherwise with 0. Narrow
/// targets are fallbacks, and not worth the code.
template <typename Body>
HWY_INLINE void with_common_width(std::int64_t width, const Body& body) {
  if constexpr (kLanes<Wide> >= 8) {
    if (width == 16) return body(std::integral_constant<std::int64_t, 16>());
    if (width == 32) return body(std::integral_constant<std::int64_t, 32>());
    if (width == 64) return body(std::integral_constant<std::int64_t, 64>());
    if (width == 128) return body(std::integral_constant<std::int64_t, 128>());
    if (width == 256) return body(std::integral_constant<std::int64_t, 256>());
  }
  body(std::integral_constant<std::int64_t, 0>());
}

/// Column c adds to lane c mod 16, and the lanes are then folded in halves.
HWY_INLINE float dot(const float* a, const float* b, std::int64_t width) {
  const Wide d;
  const std::int64_t whole = width - width % kSumLanes;
  HWY_ALIGN float lanes[kSumLanes];
  for (std::int64_t lane = 0; lane < kSumLanes; lane += kLanes<Wide>) {
    auto sum = hn::Zero(d);
    for (std::int64_t c = lane; c < whole; c += kSumLanes) {
      sum = hn::Add(sum, hn::Mul(load(d, a + c), load(d, b + c)));
    }
    hn::Store(sum, d, lanes + lane);
  }
  for (std::int64_t c = whole; c < width; ++c) lanes[c - whole] += a[c] * b[c];
  const Quad q;
  for (std::int64_t lane = 0; lane < 4; lane += kLanes<Quad>) {
    const float* first = lanes + lane;
    const auto even = hn::Add(load(q, first), load(q, first + 8));
    const auto odd = hn::Add(load(q, first + 4), load(q, first + 12));
    hn::Store(hn::Add(even, odd), q, lanes + lane);
  }
  return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

// `Terms` is a list of vectors with weights: table rows going forward, gradients going backward.
//   present(i)       false for a term to leave out
//   vector(i), weight(i)
//   kWeighted        false if every weight is 1
//   look_ahead<n>(i, column)  prefetches for a later term, which may be of a later sum, as n
//                    columns of this one are added

/// Where a sum goes. A streamed one passes the caches by, and must be aligned to a cache line.
struct SumTarget {
  float* values;
  bool streamed = false;
};

/// Sums `kVectors` SIMD vectors' worth of columns, with the sums in registers.
template <std::int64_t kVectors, typename D, typename Terms>
HWY_INLINE void sum_block(D d, const Terms& terms, Range summed, std::int64_t column,
                          SumTarget target) {
  hn::Vec<D> sums[kVectors];
#pragma GCC unroll 16
  for (std::int64_t k = 0; k < kVectors; ++k) sums[k] = hn::Zero(d);
  for (std::int64_t i = summed.begin; i < summed.end; ++i) {
    terms.template look_ahead<kVectors * kLanes<D>>(i, column);
    if (HWY_UNLIKELY(!terms.present(i))) continue;
    const auto* vector = terms.vector(i) + column;
#pragma GCC unroll 16
    for (std::int64_t k = 0; k < kVectors; ++k) {
      auto term = load(d, vector + k * kLanes<D>);
      if constexpr (Terms::kWeighted) term = hn::Mul(hn::Set(d, terms.weight(i)), term);
      sums[k] = hn::Add(sums[k], term);
    }
  }
  float* out = target.values + column;
  if constexpr (kLanes<D> >= 8) {
    if (target.streamed) {
#pragma GCC unroll 16
      for (std::int64_t k = 0; k < kVectors; ++k) hn::Stream(sums[k], d, out + k * kLanes<D>);
      return;
    }
  }
#pragma GCC unroll 16
  for (std::int64_t k = 0; k < kVectors; ++k) hn::StoreU(sums[k], d, out + k * kLanes<D>);
}

/// Sums blocks from `column` on for as long as they fit, and returns the first column left.
template <std::int64_t kVectors, typename D, typename Terms>
HWY_INLINE std::int64_t sum_blocks(D d, const Terms& terms, Range summed, std::int64_t column,
                                   std::int64_t width, SumTarget target) {
  for (; column + kVectors * kLanes<D> <= width; column += kVectors * kLanes<D>) {
    sum_block<kVectors>(d, terms, summed, column, target);
  }
  return column;
}

/// Writes the sum of the `summed` terms, in the widest blocks of columns that fit. `kWidth` is the
/// width, or 0.
template <std::int64_t kWidth, typename Terms>
HWY_INLINE void sum_terms(const Terms& terms, Range summed, std::int64_t width, SumTarget target) {
  constexpr std::int64_t kWideLanes = kLanes<Wide>;
  if constexpr (kWidth != 0) {
    // Half the registers: AVX-512 has 32, and AVX2 has 16.
    constexpr std::int64_t kVectors = std::min(kWidth / kWideLanes, kWideLanes);
    sum_blocks<kVectors>(Wide(), terms, summed, 0, kWidth, target);
  } else {
    const SumTarget out{target.values};
    std::int64_t c = sum_blocks<8>(Wide(), terms, summed, 0, width, out);
    if (c == width) return;
    if constexpr (kWideLanes > 4) {
      c = sum_blocks<4>(Wide(), terms, summed, c, width, out);
      c = sum_blocks<2>(Wide(), terms, summed, c, width, out);
      c = sum_blocks<1>(Wide(), terms, summed, c, width, out);
      if (c == width) return;
    }
    if constexpr (kWideLanes > 1) c = sum_blocks<1>(Quad(), terms, summed, c, width, out);
    sum_blocks<1>(Single(), terms, summed, c, width, out);
  }
}

}  // namespace shardsim::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
