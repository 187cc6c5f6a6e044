#pragma once

#include <span>

namespace shardsim::sim {

/// A number in a reference formula: the range, worked out in double precision, in which an fp32
/// implementation's value must lie. Each operation leaves room for two roundings to fp32, so that
/// the implementation may regroup a product, or divide by way of a reciprocal.
class Real {
 public:
  Real() = default;
  /// Implicit, so that formulas read as they are written. What no float equals counts as rounded.
  Real(double value);
  Real(double low, double high) : low_(low), high_(high) {}

  [[nodiscard]] double low() const { return low_; }
  [[nodiscard]] double high() const { return high_; }

  friend Real operator+(Real a, Real b);
  friend Real operator*(Real a, Real b);
  friend Real operator/(Real a, Real b);
  friend Real operator-(Real a) { return {-a.high_, -a.low_}; }
  friend Real operator-(Real a, Real b) { return a + -b; }
  Real& operator+=(Real other) { return *this = *this + other; }
  Real& operator-=(Real other) { return *this = *this - other; }
  Real& operator*=(Real other) { return *this = *this * other; }
  Real& operator/=(Real other) { return *this = *this / other; }

  // Only an argument of this type finds these, so they hide nothing of <cmath>. A range has no
  // one order, which is why there are no comparisons.
  friend Real sqrt(Real x) { return x.square_root(); }
  friend Real abs(Real x) { return max(max(x, -x), 0); }
  friend Real min(Real a, Real b) { return -max(-a, -b); }
  friend Real max(Real a, Real b) {
    return {a.low_ > b.low_ ? a.low_ : b.low_, a.high_ > b.high_ ? a.high_ : b.high_};
  }
  /// -1, 0 or 1.
  friend Real sign(Real x) { return {sign_of(x.low_), sign_of(x.high_)}; }

 private:
  static double sign_of(double x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }
  [[nodiscard]] Real square_root() const;

  double low_ = 0;
  double high_ = 0;
};

/// Added up in any order, as by SIMD lanes.
[[nodiscard]] Real sum_of(std::span<const Real> terms);

}  // namespace shardsim::sim
