#include "shardsim/report/repro_report.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/report/text.h"

namespace shardsim::sim {
namespace {

void add_story_finding(Page& page, const Finding& finding) {
  page.paragraph({finding.check + "  ", Tone::Bad}, {finding.message}, 2);
}

void add_story_replay(Page& page, const Trial& trial, std::string_view program) {
  page.line({{"replay: ", Tone::Quiet}, {shell_command(program, trial.replay)}}, 2);
}

void add_faulty_trial(Page& page, const Reproduction& reproduction) {
  const KnownBug& bug = reproduction.bug;
  page.heading("With the fault", reproduction.faulty.implementation);
  if (const Finding* finding = reproduction.expected_finding()) {
    add_story_finding(page, *finding);
    return;
  }
  page.paragraph({"missed  ", Tone::Bad},
                 {fmt::format("expected a finding of {} that says \"{}\"", bug.expected_check,
                              joined(bug.expected_words, "\" and \""))},
                 2);
  for (const Finding& finding : reproduction.faulty.findings) add_story_finding(page, finding);
}

void add_clean_trial(Page& page, const Reproduction& reproduction) {
  const Trial& clean = reproduction.clean;
  page.heading("Without it", clean.implementation);
  page.paragraph({}, {reproduction.bug.right}, 2);
  page.line({clean.ok ? Cell{"clean  ", Tone::Good} : Cell{"not clean  ", Tone::Bad},
             {fmt::format("{} in {} comparisons", counted(count_of(clean.findings), "finding"),
                          with_commas(clean.compared))}},
            2);
  for (const Finding& finding : clean.findings) add_story_finding(page, finding);
}

}  // namespace

const Finding* Reproduction::expected_finding() const {
  const auto found = std::ranges::find_if(faulty.findings, [&](const Finding& finding) {
    return finding.check == bug.expected_check &&
           std::ranges::all_of(bug.expected_words, [&](const std::string& word) {
             return finding.message.find(word) != std::string::npos;
           });
  });
  return found == faulty.findings.end() ? nullptr : &*found;
}

std::vector<std::string> Reproduction::caught_by() const {
  std::vector<std::string> checks;
  for (const Finding& finding : faulty.findings) {
    if (std::ranges::find(checks, finding.check) == checks.end()) checks.push_back(finding.check);
  }
  return checks;
}

std::string name_of_kind(BugKind kind) { return kind == BugKind::Library ? "library" : "usage"; }

void add_bug_list(Page& page, std::span<const KnownBug> bugs) {
  std::vector<TextRow> rows = {title_row({"bug", "kind"}, 2)};
  for (const KnownBug& bug : bugs) {
    rows.push_back({.cells = {{bug.id, Tone::Heading}, {name_of_kind(bug.kind)}},
                    .notes = {{bug.title}, {bug.source, Tone::Quiet}}});
  }
  page.table(rows);
}

void add_story(Page& page, const Reproduction& reproduction, std::string_view program) {
  const KnownBug& bug = reproduction.bug;
  page.heading(bug.id, bug.source);
  page.paragraph({}, {bug.title}, 0);
  page.heading("What went wrong");
  page.paragraph({}, {bug.mistake}, 2);
  add_faulty_trial(page, reproduction);
  add_story_replay(page, reproduction.faulty, program);
  add_clean_trial(page, reproduction);
  add_story_replay(page, reproduction.clean, program);
}

void add_repro_table(Page& page, std::span<const Reproduction> reproductions) {
  std::vector<TextRow> rows = {title_row({"bug", "with the fault", "without"}, 3)};
  for (const Reproduction& reproduction : reproductions) {
    const Finding* finding = reproduction.expected_finding();
    rows.push_back(
        {{{reproduction.bug.id},
          finding ? Cell{"caught by " + finding->check, Tone::Good} : Cell{"missed", Tone::Bad},
          reproduction.clean.ok ? Cell{"clean", Tone::Good} : Cell{"not clean", Tone::Bad}}});
  }
  page.table(rows);
}

void add_repro_verdict(Page& page, std::span<const Reproduction> reproductions) {
  const std::int64_t reproduced = std::ranges::count_if(reproductions, &Reproduction::ok);
  page.blank_line();
  page.line(
      {reproduced == count_of(reproductions) ? Cell{"PASS ", Tone::Good} : Cell{"FAIL ", Tone::Bad},
       {fmt::format("{} of {} caught with the fault and clean without", reproduced,
                    counted(count_of(reproductions), "bug"))}});
}

}  // namespace shardsim::sim
