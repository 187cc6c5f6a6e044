#pragma once

#include <string_view>

namespace shardsim::sim::html {

/// assets/page.html with its style and its script. bundle.cmake writes the definition.
[[nodiscard]] std::string_view page_template();

}  // namespace shardsim::sim::html
