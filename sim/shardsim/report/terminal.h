#pragma once

#include <span>
#include <string>
#include <string_view>

#include "shardsim/report/document.h"
#include "shardsim/report/page.h"

// A run's report for a terminal, and the last lines of every command that comes to a verdict.
namespace shardsim::sim {

/// Replay commands start with `program`.
void add_run_report(Page& page, const RunDocument& document, std::string_view program);

/// "PASS ", "UNCHECKED " or "FAIL ", in its colour.
[[nodiscard]] Cell verdict_word(Judgement judgement);
/// The distinct kinds, with commas between them.
[[nodiscard]] std::string kinds_of(std::span<const Unchecked> unchecked);
void add_warnings(Page& page, std::span<const Warning> warnings);
void add_unchecked(Page& page, std::span<const Unchecked> unchecked);
void add_not_covered(Page& page, std::span<const std::string> lines);

}  // namespace shardsim::sim
