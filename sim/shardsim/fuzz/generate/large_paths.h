#pragma once

#include "shardsim/fuzz/generate/generator.h"

// Two ways for a cheap case to run what only large jobs do: one dimension far out while the others
// stay small, and thresholds that are lowered to meet it.
namespace shardsim::sim {

/// On a log scale, and as often as not within one of a power of two.
[[nodiscard]] Stretch choose_stretch(Choices& choices);

/// A legal scenario that has the stretch. `world_size` counts unless that is of the ranks.
[[nodiscard]] Scenario generate_stretched(Choices& choices, std::int32_t world_size,
                                          const Stretch& stretch);

/// Lowers about half of the library's thresholds.
[[nodiscard]] Tuning choose_tuning(Choices& choices);

/// Makes a small MCH shard sample its residents, watch some, and at times sample too few.
void shorten_mch_lists(Choices& choices, Tuning& tuning);

}  // namespace shardsim::sim
