#pragma once

#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

/// Adds the warnings about the data to a result that has its verdict, and decides `ok`.
void close_result(const BatchLoader& loader, bool metadata_only, RunResult& result);

}  // namespace shardsim::sim
