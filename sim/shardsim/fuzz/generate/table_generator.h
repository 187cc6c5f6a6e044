#pragma once

#include "shardsim/fuzz/generate/generator.h"

namespace shardsim::sim {

/// Appends a table that uses `features`, and how its bags are drawn, to a scenario whose world and
/// replication are settled.
void add_generated_table(Choices& choices, const Features& features, Scenario& scenario);

/// Appends a copy of one of the scenario's tables, with features of its own. Most tables of a real
/// model are alike, and those are the ones that a library groups and can then confuse.
void add_alike_table(Choices& choices, Scenario& scenario);

/// One of the divisors of `number`.
[[nodiscard]] std::int32_t choose_divisor(Choices& choices, std::int32_t number);

}  // namespace shardsim::sim
