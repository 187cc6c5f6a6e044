#pragma once

#include "shardsim/fuzz/generate/generator.h"

namespace shardsim::sim {

/// Replaces a legal scenario's synthetic data by literal batches that no distribution would give:
/// ids at the ends of shards and of integer types, sizes that change from step to step, features
/// and whole batches left out, and bags that samples share in any order.
void generate_literal_batches(Choices& choices, Scenario& scenario);

}  // namespace shardsim::sim
