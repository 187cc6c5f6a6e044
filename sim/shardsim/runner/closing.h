#pragma once

#include "shardsim/runner/run.h"
#include "shardsim/scenario/dealer.h"

namespace shardsim::sim {

/// Adds the warnings about the data to a result that has its verdict, and decides `ok`.
void close_result(const Dealer& dealer, bool metadata_only, RunResult& result);

}  // namespace shardsim::sim
