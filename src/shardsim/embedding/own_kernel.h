#pragma once

#include "shardsim/embedding/parts.h"
#include "shardsim/own_parts.h"

namespace shardsim {

/// Puts a user's parts among the CPU's. A kernel or an optimizer serves both fused and dense
/// tables.
void use_own_parts(const OwnParts& own, Parts& parts);

}  // namespace shardsim
