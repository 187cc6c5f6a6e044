#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "shardsim/core/config.h"

// The values that an fp32 computation can give, worked out in double precision.
//
// An operation on single values whose true result is a float gives that float. Any other result r
// is widened by what rounding can do to it: u·|r| with u = 2^-24, or the least subnormal where it
// underflows. Rounding to nearest really errs by at most u/(1 + u), and that slack of 2^-48 covers
// the oracle's own errors of 2^-53.
namespace shardsim::sim::oracle {

inline constexpr double kUnitRoundoff = 0x1p-24;
inline constexpr double kLeastFloat = 0x1p-149;
inline constexpr double kGreatestFloat = std::numeric_limits<float>::max();

struct Interval {
  double low = 0;
  double high = 0;

  constexpr Interval() = default;
  /// Implicit, so that formulas read as they are written.
  constexpr Interval(float value) : low(value), high(value) {}
  constexpr Interval(double least, double greatest) : low(least), high(greatest) {}

  [[nodiscard]] constexpr bool is_exact() const { return low == high; }
  [[nodiscard]] constexpr bool is_zero() const { return low == 0 && high == 0; }
  [[nodiscard]] constexpr bool contains(double x) const { return low <= x && x <= high; }
  /// False for NaN too.
  [[nodiscard]] constexpr bool is_finite() const {
    return low >= -kGreatestFloat && high <= kGreatestFloat;
  }
};

/// What may overflow, or divide by zero.
inline constexpr Interval kAnything{-std::numeric_limits<double>::infinity(),
                                    std::numeric_limits<double>::infinity()};

/// Requires a value within the range of floats.
[[nodiscard]] inline double nearest_float(double x) {
  // GCC 12 at -O2 vectorises two neighbouring casts to float and back, and then drops them.
  const volatile auto narrow = static_cast<float>(x);
  return narrow;
}

[[nodiscard]] inline Interval rounded(Interval real) {
  if (!real.is_finite()) return kAnything;
  if (real.is_exact() && static_cast<float>(real.low) == real.low) return real;
  return {real.low - (kUnitRoundoff * std::abs(real.low) + kLeastFloat),
          real.high + (kUnitRoundoff * std::abs(real.high) + kLeastFloat)};
}

[[nodiscard]] inline Interval hull(Interval a, Interval b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

/// For a value that cannot be negative, whatever the widening says.
[[nodiscard]] inline Interval non_negative(Interval x) { return {std::max(x.low, 0.0), x.high}; }

[[nodiscard]] inline Interval operator+(Interval a, Interval b) {
  if (a.is_zero()) return b;
  if (b.is_zero()) return a;
  return rounded({a.low + b.low, a.high + b.high});
}

[[nodiscard]] inline Interval operator-(Interval a, Interval b) {
  return a + Interval{-b.high, -b.low};
}

[[nodiscard]] inline Interval between(double a, double b) {
  return {std::min(a, b), std::max(a, b)};
}

[[nodiscard]] inline Interval operator*(Interval a, Interval b) {
  if (!a.is_finite() || !b.is_finite()) return kAnything;
  return rounded(
      hull(between(a.low * b.low, a.low * b.high), between(a.high * b.low, a.high * b.high)));
}

[[nodiscard]] inline Interval operator/(Interval a, Interval b) {
  if (!a.is_finite() || !b.is_finite() || b.contains(0)) return kAnything;
  return rounded(
      hull(between(a.low / b.low, a.low / b.high), between(a.high / b.low, a.high / b.high)));
}

[[nodiscard]] inline Interval square(Interval x) {
  const Interval ends = between(x.low * x.low, x.high * x.high);
  return non_negative(rounded({x.contains(0) ? 0.0 : ends.low, ends.high}));
}

/// Of a value that cannot be negative.
[[nodiscard]] inline Interval square_root(Interval x) {
  return non_negative(rounded({std::sqrt(std::max(x.low, 0.0)), std::sqrt(x.high)}));
}

/// a·b/c, however it is bracketed.
[[nodiscard]] inline Interval scaled(Interval a, Interval b, Interval c) {
  return hull((a * b) / c, hull((a / c) * b, a * (b / c)));
}

/// One correctly rounded division. Rounding is monotone, so an exact value stays exact.
[[nodiscard]] inline Interval divided_once(Interval x, std::int64_t count) {
  if (count == 1) return x;
  if (!x.is_finite()) return kAnything;
  const double divisor = static_cast<float>(count);
  return {nearest_float(x.low / divisor), nearest_float(x.high / divisor)};
}

/// A sum of floats, in any order and any bracketing.
///
/// If all terms are multiples of q = 2^k, and neither the positive nor the negative ones add up to
/// more than 2^24·q, every partial sum is a float and the sum is exact. Otherwise n terms err by at
/// most (n − 1)·u·Σ|term| (Jeannerod and Rump's form of γₙ). Addition never underflows.
class Sum {
 public:
  void add(Interval term) {
    if (term.is_zero()) return;
    low_ += term.low;
    high_ += term.high;
    magnitude_ += std::max(-term.low, term.high);
    ++term_count_;
    const bool is_float = term.is_exact() && term.is_finite();
    lowest_bit_ =
        std::min(lowest_bit_, is_float ? lowest_bit_of(static_cast<float>(term.low)) : kNoGrid);
  }

  void add_product(float weight, Interval term) { add(weight == 1 ? term : weight * term); }

  [[nodiscard]] Interval total() const {
    if (!(magnitude_ <= kGreatestFloat)) return kAnything;
    if (term_count_ <= 1) return {low_, high_};
    const double greatest_partial_sum = (magnitude_ + std::abs(low_)) / 2;
    if (greatest_partial_sum <= power_of_two(lowest_bit_ + 24)) return {low_, high_};
    // The last factor covers the same bound for the sums in double precision.
    const double error = (term_count_ - 1) * kUnitRoundoff * magnitude_ * (1 + 0x1p-20);
    return {low_ - error, high_ + error};
  }

 private:
  /// Below the lowest bit of any float by more than its precision.
  static constexpr std::int32_t kNoGrid = -400;

  /// The k of the greatest 2^k that divides a nonzero float.
  static std::int32_t lowest_bit_of(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const auto exponent = static_cast<std::int32_t>((bits >> 23U) & 0xFFU);
    return std::max(exponent, 1) - 150 + std::countr_zero(bits | (1U << 23U));
  }

  static double power_of_two(std::int32_t exponent) {
    return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52U);
  }

  double low_ = 0;
  double high_ = 0;
  double magnitude_ = 0;
  std::int32_t term_count_ = 0;
  std::int32_t lowest_bit_ = 128;
};

/// After a trip through a quantised collective: scaled, clamped, narrowed, and scaled back.
[[nodiscard]] Interval transported(Interval x, Precision precision, float loss_scale);

/// As an fp16 table stores it: the nearest value, or either neighbour.
[[nodiscard]] Interval stored_as_fp16(Interval x, bool either_neighbour);

[[nodiscard]] bool is_fp16(float value);

/// For each of `totals`, exactly what a `Sum` makes of that column of `rows`, counted from
/// `first_column`. Sums of plain floats are most of the oracle's work, and this takes four at once.
void sum_columns(std::span<const float* const> rows, std::int64_t first_column,
                 std::span<Interval> totals);

}  // namespace shardsim::sim::oracle
