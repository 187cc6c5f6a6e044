#pragma once

#include <span>

#include "shardsim/oracle/interval.h"

namespace shardsim::sim::oracle {

/// For each of `totals`, exactly what a `Sum` makes of that column of `rows`, counted from
/// `first_column`. Sums of plain floats are most of the oracle's work, and this takes four at once.
void sum_columns(std::span<const float* const> rows, std::int64_t first_column,
                 std::span<Interval> totals);

}  // namespace shardsim::sim::oracle
