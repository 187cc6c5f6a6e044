#pragma once

#include <cstdint>
#include <string>

#include "shardsim/core/index.h"

namespace shardsim::sim {

/// Where a rank is in the user's own code.
struct SourcePlace {
  Rank rank = -1;  ///< -1 for a process that is no rank.
  std::string file;
  std::int64_t line = 0;  ///< 0 if the place is not known.
  std::string function;
  std::string text;  ///< For a message: the line, the library calls beneath it and its callers.
};

}  // namespace shardsim::sim
