#pragma once

#include <cstdint>

#include "shardsim/core/config.h"
#include "shardsim/plan/config_section.h"

namespace shardsim::planning {

/// Throws ConfigError unless the table's managed collision, which it must have, is legal. `outer`
/// is the table's own section.
void validate_collision(const ConfigSection& outer, const TableConfig& table,
                        std::int32_t replica_count);

}  // namespace shardsim::planning
