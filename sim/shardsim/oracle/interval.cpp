#include "shardsim/oracle/interval.h"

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

}  // namespace shardsim::sim::oracle
