#pragma once

#include <cstdint>
#include <limits>

// Integer arithmetic on sizes that is right over the whole 64-bit range.
namespace shardsim {

/// Requires count >= 0 and divisor > 0.
[[nodiscard]] constexpr std::int64_t divide_rounding_up(std::int64_t count, std::int64_t divisor) {
  return count / divisor + (count % divisor != 0 ? 1 : 0);
}

/// floor(total × part / whole). Requires total >= 0 and 0 <= part <= whole, with whole > 0.
[[nodiscard]] constexpr std::int64_t share_of(std::int64_t total, std::int64_t part,
                                              std::int64_t whole) {
  __extension__ using Wide = __int128;
  return static_cast<std::int64_t>(Wide{total} * part / whole);
}

[[nodiscard]] constexpr std::int64_t saturating_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (!__builtin_add_overflow(a, b, &sum)) return sum;
  using Limits = std::numeric_limits<std::int64_t>;
  return b > 0 ? Limits::max() : Limits::min();
}

/// Requires factors that are not negative.
[[nodiscard]] constexpr std::int64_t saturating_multiply(std::int64_t a, std::int64_t b) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  return b > 0 && a > kMost / b ? kMost : a * b;
}

}  // namespace shardsim
