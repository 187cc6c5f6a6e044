#include "shardsim/oracle/interval.h"

#include <cstring>

namespace shardsim::sim::oracle {
namespace {

struct NarrowFormat {
  int fraction_bits;
  int least_normal_exponent;
  double greatest;
};

constexpr NarrowFormat kFp16Format{10, -14, 65504.0};
constexpr NarrowFormat kBf16Format{7, -126, 0x1.FEp127};

/// The distance between the format's values around `x`.
double spacing_at(double x, const NarrowFormat& format) {
  const int exponent = x == 0 ? format.least_normal_exponent : std::ilogb(x);
  return std::ldexp(1.0, std::max(exponent, format.least_normal_exponent) - format.fraction_bits);
}

/// Ties go to even.
double nearest_in(double x, const NarrowFormat& format) {
  const double spacing = spacing_at(x, format);
  return std::nearbyint(x / spacing) * spacing;
}

constexpr std::size_t kColumnsAtOnce = 4;

using FourFloats [[gnu::vector_size(16)]] = float;
using FourInts [[gnu::vector_size(16)]] = std::int32_t;
using TwoDoubles [[gnu::vector_size(16)]] = double;

/// Sum's fields for four columns. In place of the lowest bit's exponent, it keeps that bit's value.
class FourSums {
 public:
  void add(FourFloats terms) {
    const FourInts bits = std::bit_cast<FourInts>(terms) & 0x7FFF'FFFF;
    const auto sizes = std::bit_cast<FourFloats>(bits);
    add_widened(terms, sums_);
    add_widened(sizes, magnitudes_);
    term_counts_ -= bits != 0;  // A comparison that holds gives -1.
    // A power of two is its own lowest bit, and any other float loses that with its last 1.
    const FourInts rest = (bits & 0x7F'FFFF) == 0 ? FourInts{} : bits & (bits - 1);
    const FourFloats lowest = sizes - std::bit_cast<FourFloats>(rest);
    grids_ = ((bits != 0) & (lowest < grids_)) != 0 ? lowest : grids_;
  }

  [[nodiscard]] Interval total(std::size_t column) const {
    const double sum = sums_[column / 2][column % 2];
    const double magnitude = magnitudes_[column / 2][column % 2];
    if (!(magnitude <= kGreatestFloat)) return kAnything;
    const std::int32_t term_count = term_counts_[column];
    if (term_count <= 1 || (magnitude + std::abs(sum)) / 2 <= 0x1p24 * grids_[column]) {
      return {sum, sum};
    }
    const double error = (term_count - 1) * kUnitRoundoff * magnitude * (1 + 0x1p-20);
    return {sum - error, sum + error};
  }

 private:
  static void add_widened(FourFloats terms, TwoDoubles (&sums)[2]) {
    using FourDoubles [[gnu::vector_size(32)]] = double;
    const auto wide = __builtin_convertvector(terms, FourDoubles);
    sums[0] += TwoDoubles{wide[0], wide[1]};
    sums[1] += TwoDoubles{wide[2], wide[3]};
  }

  TwoDoubles sums_[2] = {};
  TwoDoubles magnitudes_[2] = {};
  FourInts term_counts_ = {};
  FourFloats grids_ = FourFloats{} + std::numeric_limits<float>::infinity();
};

}  // namespace

Interval transported(Interval x, Precision precision, float loss_scale) {
  if (precision == Precision::Fp32) return x;
  if (!x.is_finite()) return kAnything;
  const NarrowFormat& format = precision == Precision::Fp16 ? kFp16Format : kBf16Format;
  // Each stage is one monotone rounding, so the ends of the interval stay its ends.
  const auto narrowed = [&](double value) {
    const double clamped = std::clamp(value * loss_scale, -format.greatest, format.greatest);
    return nearest_in(nearest_float(clamped), format) / loss_scale;
  };
  const Interval wide = between(narrowed(x.low), narrowed(x.high));
  if (!wide.is_finite()) return kAnything;
  return {nearest_float(wide.low), nearest_float(wide.high)};
}

Interval stored_as_fp16(Interval x, bool either_neighbour) {
  if (!x.is_finite()) return kAnything;
  if (!either_neighbour) return {nearest_in(x.low, kFp16Format), nearest_in(x.high, kFp16Format)};
  const double below = spacing_at(x.low, kFp16Format);
  const double above = spacing_at(x.high, kFp16Format);
  return {std::floor(x.low / below) * below, std::ceil(x.high / above) * above};
}

bool is_fp16(float value) {
  return std::abs(value) <= kFp16Format.greatest && nearest_in(value, kFp16Format) == value;
}

void sum_columns(std::span<const float* const> rows, std::int64_t first_column,
                 std::span<Interval> totals) {
  std::size_t done = 0;
  for (; done + kColumnsAtOnce <= totals.size(); done += kColumnsAtOnce) {
    FourSums sums;
    for (const float* row : rows) {
      FourFloats terms;
      std::memcpy(&terms, row + first_column + done, sizeof(terms));
      sums.add(terms);
    }
    for (std::size_t i = 0; i < kColumnsAtOnce; ++i) totals[done + i] = sums.total(i);
  }
  for (; done < totals.size(); ++done) {
    Sum sum;
    for (const float* row : rows) sum.add(row[first_column + done]);
    totals[done] = sum.total();
  }
}

}  // namespace shardsim::sim::oracle
