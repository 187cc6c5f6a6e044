#include "shardsim/report/verdict_lines.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "shardsim/core/text.h"

namespace shardsim::sim {

std::string_view name_of_judgement(Judgement judgement) {
  constexpr std::array<std::string_view, 3> kNames = {"pass", "unchecked", "fail"};
  return kNames[static_cast<std::size_t>(judgement)];
}

Cell verdict_word(Judgement judgement) {
  if (judgement == Judgement::Pass) return {"PASS ", Tone::Good};
  return judgement == Judgement::Fail ? Cell{"FAIL ", Tone::Bad}
                                      : Cell{"UNCHECKED ", Tone::Caution};
}

std::string kinds_of(std::span<const Unchecked> unchecked) {
  std::vector<std::string> kinds;
  for (const Unchecked& each : unchecked) {
    if (std::ranges::count(kinds, each.kind) == 0) kinds.push_back(each.kind);
  }
  return joined(kinds, ", ");
}

void add_unchecked(Page& page, std::span<const Unchecked> unchecked) {
  if (!unchecked.empty()) page.heading("Unchecked");
  for (const Unchecked& each : unchecked) {
    page.line({{each.kind, Tone::Caution}}, 2);
    page.paragraph({}, {each.message}, 4);
  }
}

std::vector<std::string> import_notes_of(const Scenario& scenario) {
  std::vector<std::string> notes;
  notes.reserve(scenario.assumed.size() + scenario.dropped.size());
  for (const auto& [subject, reason] : scenario.assumed) {
    notes.push_back(fmt::format("assumed {}: {}", subject, reason));
  }
  for (const auto& [subject, reason] : scenario.dropped) {
    notes.push_back(fmt::format("dropped {}: {}", subject, reason));
  }
  return notes;
}

void add_not_covered(Page& page, std::span<const std::string> lines) {
  if (!lines.empty()) page.heading("Not covered");
  for (const std::string& line : lines) page.paragraph({"- ", Tone::Quiet}, {line}, 2);
}

}  // namespace shardsim::sim
