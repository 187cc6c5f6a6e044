#include "shardsim/testing/real.h"

#include "shardsim/oracle/interval.h"

namespace shardsim::sim {
namespace {

oracle::Interval interval_of(Real x) { return {x.low(), x.high()}; }

bool is_zero(Real x) { return interval_of(x).is_zero(); }

/// The oracle's operations round once, and not at all where their own grouping is exact.
Real rounded_again(oracle::Interval x) {
  if (!x.is_finite()) return {oracle::kAnything.low, oracle::kAnything.high};
  if (x.is_zero()) return {};
  const auto slack = [roundings = x.is_exact() ? 2 : 1](double end) {
    return roundings * (oracle::kUnitRoundoff * std::abs(end) + oracle::kLeastFloat);
  };
  // Rounding changes no sign.
  const double low = x.low - slack(x.low);
  const double high = x.high + slack(x.high);
  return {x.low >= 0 ? std::max(low, 0.0) : low, x.high <= 0 ? std::min(high, 0.0) : high};
}

}  // namespace

Real::Real(double value) {
  const oracle::Interval nearby = oracle::rounded({value, value});
  low_ = nearby.low;
  high_ = nearby.high;
}

Real operator+(Real a, Real b) {
  if (is_zero(a) || is_zero(b)) return is_zero(a) ? b : a;
  return rounded_again(interval_of(a) + interval_of(b));
}

Real operator*(Real a, Real b) { return rounded_again(interval_of(a) * interval_of(b)); }

Real operator/(Real a, Real b) { return rounded_again(interval_of(a) / interval_of(b)); }

Real Real::square_root() const {
  // A square of a range around 0 reaches below 0, where no square is. One that lies wholly there
  // has no root, and admits nothing.
  if (high_ < 0) return {std::nan(""), std::nan("")};
  return rounded_again(oracle::square_root({low_, high_}));
}

Real sum_of(std::span<const Real> terms) {
  oracle::Sum sum;
  for (const Real term : terms) sum.add(interval_of(term));
  return rounded_again(sum.total());
}

}  // namespace shardsim::sim
