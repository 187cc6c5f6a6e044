#pragma once

#include <string>
#include <string_view>

#include "shardsim/core/error.h"

namespace shardsim::sim {

/// Text with the same meaning and the same lines that toml++ 3.3 can be trusted with, or an
/// InputError. That library follows a dotted key until the stack overflows, and its test for white
/// space is undefined for many letters beyond ASCII, such as "é".
[[nodiscard]] std::string screen_toml(std::string_view text, const std::string& source);

[[nodiscard]] InputError toml_nesting_error(SourceLocation location);

}  // namespace shardsim::sim
