#pragma once

#include <cstdint>

#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// About a second's worth.
inline constexpr std::int64_t kMostGeneratedWork = std::int64_t{1} << 23U;

/// At most how many weights the ranks of a synthetic scenario look up, counted once for each copy
/// of a table that has to learn of them. Time and memory both follow it.
[[nodiscard]] std::int64_t work_of(const Scenario& scenario);

/// Halves long bags, large batches and long runs until the work is within kMostGeneratedWork or all
/// are of ordinary size. Each large size is cheap alone, but together they can take minutes, which
/// a fuzzer cannot tell from a hang.
void limit_work(Scenario& scenario);

}  // namespace shardsim::sim
