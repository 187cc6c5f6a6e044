#pragma once

#include "shardsim/report/page.h"
#include "tools/torchrec/printed_plan.h"

namespace shardsim::sim {

/// The tables, the shard map of those whose size is known, and all that was assumed or dropped.
void add_printed_plan_report(Page& page, const targets::PrintedPlan& plan);

}  // namespace shardsim::sim
