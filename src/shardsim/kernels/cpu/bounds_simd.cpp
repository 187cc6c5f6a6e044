#include "shardsim/kernels/cpu/bounds_simd.h"

#include "shardsim/core/index.h"
#include "shardsim/kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shardsim/kernels/cpu/bounds_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardsim::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Whether `margins(d, i)` has its top bit clear for every i below `count`. The lanes are unsigned,
/// so that a difference below zero wraps round to set it.
template <typename Margins>
HWY_INLINE bool no_margin_is_negative(std::int64_t count, const Margins& margins) {
  const auto any_from = [&](auto d, std::int64_t& i) HWY_ATTR {
    const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
    auto seen = hn::Zero(d);
    for (; i + lanes <= count; i += lanes) seen = hn::Or(seen, margins(d, i));
    return !hn::AllTrue(d, hn::Eq(hn::ShiftRight<63>(seen), hn::Zero(d)));
  };
  std::int64_t i = 0;
  return !any_from(hn::ScalableTag<std::uint64_t>(), i) &&
         !any_from(hn::CappedTag<std::uint64_t, 1>(), i);
}

bool all_within(const std::uint64_t* rows, std::int64_t count, std::uint64_t row_count) {
  return no_margin_is_negative(count, [=](auto d, std::int64_t i) HWY_ATTR {
    const auto next = hn::Add(hn::LoadU(d, rows + i), hn::Set(d, 1));
    return hn::Or(next, hn::Sub(hn::Set(d, row_count), next));
  });
}

bool all_ascend(const std::uint64_t* offsets, std::int64_t count) {
  return no_margin_is_negative(count - 1, [=](auto d, std::int64_t i) HWY_ATTR {
    const auto next = hn::LoadU(d, offsets + i + 1);
    return hn::Or(next, hn::Sub(next, hn::LoadU(d, offsets + i)));
  });
}

}  // namespace shardsim::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardsim::cpu {

HWY_EXPORT(all_within);
HWY_EXPORT(all_ascend);

bool rows_are_within(std::span<const std::int64_t> rows, std::int64_t row_count) {
  static_assert(kNoRow == -1);
  const auto* bits = reinterpret_cast<const std::uint64_t*>(rows.data());
  return HWY_DYNAMIC_DISPATCH(all_within)(bits, count_of(rows), row_count);
}

bool offsets_ascend(std::span<const std::int64_t> offsets) {
  if (offsets.empty()) return true;
  const auto* bits = reinterpret_cast<const std::uint64_t*>(offsets.data());
  return offsets.front() >= 0 && HWY_DYNAMIC_DISPATCH(all_ascend)(bits, count_of(offsets));
}

}  // namespace shardsim::cpu
#endif
