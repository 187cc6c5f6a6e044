#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "shardsim/core/error.h"

namespace shardsim::io {

/// Bytes that are not what their format says. Whoever knows the file's name makes an InputError of
/// it.
class FormatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require_format(bool holds, const char* cause) {
  if (!holds) throw FormatError(cause);
}

/// Every stored format refuses a later version in these words, before it reads anything else.
inline void refuse_newer_format(std::int64_t found, std::int64_t newest_known,
                                const SourceLocation& location) {
  if (found <= newest_known) return;
  throw InputError("format " + std::to_string(found) +
                       " is newer than this shardsim, which reads " + std::to_string(newest_known),
                   "Use a newer shardsim.", location);
}

}  // namespace shardsim::io
