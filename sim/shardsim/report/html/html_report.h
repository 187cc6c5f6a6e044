#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardsim/report/document.h"
#include "shardsim/report/page.h"

// The pages of --html. Each holds its command's document, which the scripts in assets/ draw, and
// the terminal's report for a viewer that runs no script. Replay commands start with `program`.
namespace shardsim::sim::html {

/// assets/page.html with its style and its script. bundle.cmake writes the definition.
[[nodiscard]] std::string_view page_template();

/// `extras` is what only the page needs: its "command" and "subject" at least.
[[nodiscard]] std::string page_of(Json document, Json extras, const Page& plain);

/// An element of "runs" with its drawing, and as many of its findings as a page has room for.
[[nodiscard]] Json drawn_run(const Json& run, Json drawing, std::string_view program);

/// `drawings` has one for each run, which may be null.
[[nodiscard]] std::string run_page(const RunDocument& document, std::vector<Json> drawings,
                                   std::string_view program);

}  // namespace shardsim::sim::html
