#pragma once

#include <span>

#include "shardsim/runtime/host.h"

namespace shardsim::sim::runtime {

/// Marks the work on the timeline. A race is found as work is enqueued, before either side need
/// have run, so the work and what it waits for are put there first.
void mark_blamed_work(const Host& host, std::span<const WorkPlace> blamed);

}  // namespace shardsim::sim::runtime
