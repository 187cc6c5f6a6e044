#pragma once

#include <cstdint>

#include "shardsim/core/half.h"
#include "shardsim/core/random.h"

namespace shardsim {

/// One of the two fp16 neighbours of `value`, with odds that make `value` the mean. Beyond the
/// largest finite fp16 there is no such pair, and it rounds to nearest.
[[nodiscard]] constexpr std::uint16_t to_fp16_stochastically(float value, Random draw) {
  const std::uint16_t nearest = to_fp16(value);
  const float magnitude = value < 0 ? -value : value;
  if (!(magnitude < kMaxFp16)) return nearest;
  auto inner = static_cast<std::uint16_t>(nearest & 0x7FFFU);
  if (from_fp16(inner) > magnitude) --inner;
  const double below = from_fp16(inner);
  const double gap = from_fp16(static_cast<std::uint16_t>(inner + 1)) - below;
  const bool outward = draw.unit() * gap < magnitude - below;
  return static_cast<std::uint16_t>((nearest & 0x8000U) | (inner + (outward ? 1U : 0U)));
}

}  // namespace shardsim
