#pragma once

#include <stdexcept>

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

}  // namespace shardsim::io
