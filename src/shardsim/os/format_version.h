#pragma once

#include <cstdint>
#include <string>

#include "shardsim/core/error.h"

namespace shardsim::io {

/// Every stored format refuses a later version in these words, before it reads anything else.
inline void refuse_newer_format(std::int64_t found, std::int64_t newest_known,
                                const SourceLocation& location) {
  if (found <= newest_known) return;
  throw InputError("format " + std::to_string(found) +
                       " is newer than this shardsim, which reads " + std::to_string(newest_known),
                   "Use a newer shardsim.", location);
}

}  // namespace shardsim::io
