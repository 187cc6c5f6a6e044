#pragma once

#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// Replaces synthetic data, or a file's, by literal batches that hold the same samples, less those
/// of ranks that a checkpoint leaves behind. Requires a scenario that passes preflight.
void write_out_batches(Scenario& scenario);

}  // namespace shardsim::sim
