#pragma once

#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/plan/config_section.h"

namespace shardsim::planning {

/// Throws ConfigError unless the table's ranks and explicit sizes make sense under some type.
void validate_sharding_keys(const ConfigSection& section, const TableConfig& table, World world,
                            World group);

/// The types that the table names, or else all, less those that its other keys rule out. Throws
/// ConfigError if that leaves none. Requires keys that validate_sharding_keys accepts.
[[nodiscard]] std::vector<ShardingType> allowed_types(const ConfigSection& section,
                                                      const TableConfig& table, World group);

}  // namespace shardsim::planning
