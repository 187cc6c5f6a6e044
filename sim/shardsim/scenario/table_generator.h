#pragma once

#include "shardsim/scenario/generator.h"

namespace shardsim::sim {

/// Appends a table that uses `features`, and how its bags are drawn, to a scenario whose world and
/// replication are settled.
void add_generated_table(Choices& choices, const Features& features, Scenario& scenario);

/// One of the divisors of `number`.
[[nodiscard]] std::int32_t choose_divisor(Choices& choices, std::int32_t number);

}  // namespace shardsim::sim
