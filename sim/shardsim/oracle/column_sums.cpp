#include "shardsim/oracle/column_sums.h"

#include <cstring>

namespace shardsim::sim::oracle {
namespace {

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
