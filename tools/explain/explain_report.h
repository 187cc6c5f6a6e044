#pragma once

#include <string>
#include <string_view>

#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"
#include "tools/explain/explanation.h"

// Commands to copy start with `program`.
namespace shardsim::explain {

/// One screen at any number of ranks.
void add_report(sim::Page& page, const Explanation& explanation, std::string_view program);
[[nodiscard]] Json json_of(const Explanation& explanation);
[[nodiscard]] std::string html_of(const Explanation& explanation, std::string_view program);

}  // namespace shardsim::explain
