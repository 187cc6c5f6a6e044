#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/report/page.h"
#include "shardsim/scenario/scenario.h"

// The last lines of a report, which are alike for every command that comes to a verdict.
namespace shardsim::sim {

/// "pass", "unchecked" or "fail".
[[nodiscard]] std::string_view name_of_judgement(Judgement judgement);
/// The same in capitals and in its colour, with a space after it.
[[nodiscard]] Cell verdict_word(Judgement judgement);

/// The distinct kinds, with commas between them.
[[nodiscard]] std::string kinds_of(std::span<const Unchecked> unchecked);
void add_unchecked(Page& page, std::span<const Unchecked> unchecked);

/// A sentence for each thing that the import of the model assumed or dropped.
[[nodiscard]] std::vector<std::string> import_notes_of(const Scenario& scenario);
void add_not_covered(Page& page, std::span<const std::string> lines);

}  // namespace shardsim::sim
