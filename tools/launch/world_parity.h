#pragma once

#include <span>
#include <vector>

#include "shardsim/report/document.h"
#include "shardsim/runtime/process/job.h"

// world-parity: the values that a script records, or else the numbers that its rank 0 prints, are
// the same on every world size, but for rounding. It cannot say which size is the wrong one, or see
// a value that is wrong on all of them alike.
namespace shardsim::cli {

using Records = std::vector<sim::runtime::RecordedValue>;

/// Compares each world that passed so far with the first such. `records` is by world.
void check_world_parity(std::span<sim::WorldReport> worlds, std::span<const Records> records);

}  // namespace shardsim::cli
