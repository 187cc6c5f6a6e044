#pragma once

#include <cstdint>
#include <span>

#include "shardsim/checks/verdict.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// A row per table: its type and shape, a bar whose height at each rank is in proportion to what
/// that rank holds, and the sizes of its shards, with equal ones told once.
void add_shard_map(Page& page, std::span<const TableSummary> tables, std::int32_t world_size);

}  // namespace shardsim::sim
