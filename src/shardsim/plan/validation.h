#pragma once

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"

namespace shardsim {

/// Throws ConfigError unless the config is legal on this world. No size is refused for being small
/// or uneven.
void validate(const EmbeddingsConfig& config, World world);

}  // namespace shardsim
