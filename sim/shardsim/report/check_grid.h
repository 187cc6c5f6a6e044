#pragma once

#include <span>

#include "shardsim/report/page.h"
#include "shardsim/report/run_report.h"

namespace shardsim::sim {

/// A row per check and a column per world size, then what each check compared. Where there are too
/// many sizes for that, those with the same outcome share a column.
void add_check_grid(Page& page, std::span<const WorldReport> worlds);

}  // namespace shardsim::sim
