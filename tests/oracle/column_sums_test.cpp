#include "shardsim/oracle/interval.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "shardsim/core/random.h"

namespace shardsim::sim::oracle {
namespace {

// Sums that are exact, nearly so or far from it, and terms from the ends of the range.
float term_of_kind(std::int64_t kind, Random draw) {
  using Limits = std::numeric_limits<float>;
  constexpr std::array kEdges = {0.0F,          -0.0F,          Limits::denorm_min(),
                                 Limits::min(), -Limits::max(), Limits::infinity(),
                                 0x1p23F,       0x1p24F,        Limits::quiet_NaN()};
  const auto whole = static_cast<float>(draw.at(0).below(9) - 4);
  if (kind == 0) return whole / 16;
  if (kind == 1) return draw.below(2) == 0 ? whole : whole * 0x1p22F;
  if (kind == 2) return draw.below(2) == 0 ? whole * 0x1p-149F : whole * 0x1p-127F;
  if (kind == 3) return draw.below(3) == 0 ? kEdges[draw.at(1).below(kEdges.size())] : whole;
  if (kind == 4) return static_cast<float>(2 * draw.unit() - 1);
  return std::bit_cast<float>(static_cast<std::uint32_t>(draw.bits()));
}

TEST(ColumnSums, give_the_intervals_of_a_sum_for_each_column) {
  for (std::uint64_t seed = 0; seed < 3000; ++seed) {
    const Random random(seed);
    const std::int64_t first_column = random.at(-1).below(3);
    std::vector<Interval> totals(random.at(-2).below(11));
    std::vector<std::vector<float>> rows(random.at(-3).below(7));
    std::vector<const float*> starts;
    for (std::vector<float>& row : rows) {
      while (row.size() < first_column + totals.size()) {
        row.push_back(term_of_kind(random.below(6), random.at(starts.size()).at(row.size())));
      }
      starts.push_back(row.data());
    }
    sum_columns(starts, first_column, totals);
    for (std::size_t column = 0; column < totals.size(); ++column) {
      Sum sum;
      for (const std::vector<float>& row : rows) sum.add(row[first_column + column]);
      ASSERT_EQ(totals[column].low, sum.total().low) << "seed " << seed << ", column " << column;
      ASSERT_EQ(totals[column].high, sum.total().high) << "seed " << seed << ", column " << column;
    }
  }
}

}  // namespace
}  // namespace shardsim::sim::oracle
