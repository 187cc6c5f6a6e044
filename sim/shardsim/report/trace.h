#pragma once

#include <vector>

#include "shardsim/os/atomic_file.h"
#include "shardsim/runtime/timeline.h"

namespace shardsim::sim {

/// Writes and commits a Chrome trace: a process for each rank, a thread for its host and each of
/// its streams, and an arrow from each awaited event to the end of the wait.
void write_trace(const std::vector<TimelineSpan>& timeline, AtomicFile& file);

}  // namespace shardsim::sim
