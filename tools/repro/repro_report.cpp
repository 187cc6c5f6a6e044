#include "tools/repro/repro_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "shardsim/core/text.h"
#include "shardsim/report/junit.h"
#include "shardsim/report/terminal.h"

namespace shardsim::sim {
namespace {

void add_story_finding(Page& page, const Finding& finding) {
  page.paragraph({finding.check + "  ", Tone::Bad}, {finding.message}, 2);
}

void add_story_replay(Page& page, const Trial& trial, std::string_view program) {
  page.line({{"replay: ", Tone::Quiet}, {shell_command(program, trial.replay)}}, 2);
}

std::string describe_expectation(const KnownBug& bug) {
  return fmt::format("a finding of {} that says \"{}\"", bug.expected_check,
                     joined(bug.expected_words, "\" and \""));
}

void add_patch_advice(Page& page, const KnownBug& bug) {
  page.heading("With the fault");
  page.paragraph({"not run  ", Tone::Caution},
                 {"The fault is a patch to the library. `ci/mutate --patches` builds it and "
                  "requires " +
                  describe_expectation(bug) + "."},
                 2);
}

void add_faulty_trial(Page& page, const Reproduction& reproduction) {
  const KnownBug& bug = reproduction.bug;
  page.heading("With the fault", reproduction.faulty.implementation);
  if (const Finding* finding = reproduction.expected_finding()) {
    add_story_finding(page, *finding);
    return;
  }
  page.paragraph({"missed  ", Tone::Bad}, {"expected " + describe_expectation(bug)}, 2);
  for (const Finding& finding : reproduction.faulty.findings) add_story_finding(page, finding);
}

void add_clean_trial(Page& page, const std::string& heading, const std::string& text,
                     const Trial& clean, std::string_view program) {
  page.heading(heading, clean.implementation);
  page.paragraph({}, {text}, 2);
  page.line({clean.ok ? Cell{"clean  ", Tone::Good} : Cell{"not clean  ", Tone::Bad},
             {fmt::format("{} in {} comparisons", counted(count_of(clean.findings), "finding"),
                          with_commas(clean.compared))}},
            2);
  for (const Finding& finding : clean.findings) add_story_finding(page, finding);
  add_story_replay(page, clean, program);
}

Cell faulty_outcome(const Reproduction& reproduction) {
  if (!reproduction.skipped.empty()) return {"skipped", Tone::Caution};
  if (reproduction.bug.form == BugForm::Patch) return {"left to ci/mutate", Tone::Quiet};
  if (reproduction.bug.form == BugForm::Absent) return {"nothing to catch", Tone::Quiet};
  if (const Finding* finding = reproduction.expected_finding()) return {finding->check, Tone::Good};
  return {"missed", Tone::Bad};
}

Cell clean_outcome(const Trial& trial) {
  return trial.ok ? Cell{"clean", Tone::Good} : Cell{"not clean", Tone::Bad};
}

void add_repro_counts(Page& page, std::span<const Reproduction> reproductions) {
  std::map<std::pair<BugForm, BugKind>, std::vector<const Reproduction*>> groups;
  for (const Reproduction& one : reproductions)
    groups[{one.bug.form, one.bug.kind}].push_back(&one);
  std::vector<TextRow> rows = {title_row({"kind", "form", "bugs", "caught"}, 2)};
  for (const auto& [key, group] : groups) {
    const KnownBug& first = group.front()->bug;
    const auto caught = std::ranges::count_if(group, &Reproduction::expected_finding);
    rows.push_back({{{name_of_kind(key.second)},
                     {name_of_form(first)},
                     figure(std::to_string(group.size())),
                     figure(first.has_faulty_run() ? std::to_string(caught) : "-")}});
  }
  page.blank_line();
  page.table(rows);
}

Json bug_json(const KnownBug& bug) {
  return {{"id", bug.id},
          {"source", text_or_null(bug.source)},
          {"injectable", bug.form == BugForm::Substitute},
          {"kind", name_of_kind(bug.kind)},
          {"form", name_of_form(bug)},
          {"title", bug.title}};
}

Json reproduction_json(const Reproduction& reproduction) {
  Json json = bug_json(reproduction.bug);
  json["ok"] = reproduction.ok();
  json["caught_by"] = reproduction.caught_by();
  json["skipped"] = text_or_null(reproduction.skipped);
  json["clean_without_fault"] = reproduction.skipped.empty() ? Json(reproduction.clean.ok) : Json();
  json["near_miss_passes"] = reproduction.near_miss ? Json(reproduction.near_miss->ok) : Json();
  json["findings"] = findings_json(reproduction.faulty.findings, reproduction.faulty.replay);
  return json;
}

JunitTest test_of_bug(const Reproduction& reproduction, std::string_view program) {
  JunitTest test{reproduction.bug.id};
  const auto fail = [&](std::string reason, const Trial& trial) {
    test.status = CheckStatus::Fail;
    test.lines.push_back(std::move(reason));
    for (const Finding& finding : trial.findings) {
      test.lines.push_back(finding.check + ": " + finding.message);
    }
    test.lines.push_back("replay: " + shell_command(program, trial.replay));
  };
  if (!reproduction.skipped.empty()) {
    return {reproduction.bug.id, CheckStatus::Skipped, {reproduction.skipped}};
  }
  if (reproduction.ok() && reproduction.bug.form == BugForm::Patch) {
    return {reproduction.bug.id, CheckStatus::Skipped, {"its fault is left to ci/mutate"}};
  }
  if (reproduction.near_miss && !reproduction.near_miss->ok) {
    fail("its near miss is not clean", *reproduction.near_miss);
  }
  if (reproduction.bug.has_faulty_run() && reproduction.expected_finding() == nullptr) {
    fail("no finding of " + reproduction.bug.expected_check + " as expected", reproduction.faulty);
  }
  if (!reproduction.clean.ok) fail("not clean without the fault", reproduction.clean);
  return test;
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

bool Reproduction::ok() const {
  return (expected_finding() != nullptr || !bug.has_faulty_run()) && clean.ok &&
         (!near_miss || near_miss->ok);
}

std::string name_of_form(const KnownBug& bug) {
  if (bug.form == BugForm::Substitute) return "substitute";
  if (bug.form == BugForm::Analyzer) return "analyzer";
  if (bug.form == BugForm::Scenario) return "scenario";
  if (bug.form == BugForm::Program) return "program";
  if (bug.form == BugForm::Patch) return "patch";
  return bug.kind == BugKind::Usage ? "harmless" : "impossible";
}

std::string name_of_kind(BugKind kind) { return kind == BugKind::Library ? "library" : "usage"; }

void add_bug_list(Page& page, std::span<const KnownBug> bugs) {
  std::vector<TextRow> rows = {title_row({"bug", "kind", "form"}, 3)};
  for (const KnownBug& bug : bugs) {
    rows.push_back(
        {.cells = {{bug.id, Tone::Heading}, {name_of_kind(bug.kind)}, {name_of_form(bug)}},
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
  if (!bug.note.empty()) {
    page.heading("In shardsim");
    page.paragraph({}, {bug.note}, 2);
  }
  if (!reproduction.skipped.empty()) {
    page.heading("Skipped");
    return page.paragraph({}, {reproduction.skipped}, 2);
  }
  if (bug.form == BugForm::Patch) add_patch_advice(page, bug);
  if (bug.has_faulty_run()) {
    add_faulty_trial(page, reproduction);
    add_story_replay(page, reproduction.faulty, program);
  }
  if (reproduction.near_miss) {
    add_clean_trial(page, "Where it hides", bug.near_miss->why, *reproduction.near_miss, program);
  }
  add_clean_trial(page, bug.form == BugForm::Absent ? "Nothing goes wrong" : "Without it",
                  bug.right, reproduction.clean, program);
}

void add_repro_table(Page& page, std::span<const Reproduction> reproductions) {
  std::vector<TextRow> rows = {title_row({"bug", "caught by", "without", "near miss"}, 4)};
  for (const Reproduction& one : reproductions) {
    rows.push_back({{{one.bug.id}, faulty_outcome(one)}});
    if (one.skipped.empty()) rows.back().cells.push_back(clean_outcome(one.clean));
    if (one.near_miss) rows.back().cells.push_back(clean_outcome(*one.near_miss));
  }
  page.table(rows);
}

void add_repro_verdict(Page& page, std::span<const Reproduction> reproductions,
                       Judgement judgement) {
  if (reproductions.size() > 1) add_repro_counts(page, reproductions);
  std::int64_t run = 0;
  std::int64_t reproduced = 0;
  std::vector<std::string> reasons;
  for (const Reproduction& one : reproductions) {
    if (!one.skipped.empty()) reasons.push_back(one.skipped);
    run += one.bug.has_faulty_run() && one.skipped.empty() ? 1 : 0;
    reproduced += one.bug.has_faulty_run() && one.ok() ? 1 : 0;
  }
  std::vector<std::string> clauses;
  if (run > 0) {
    clauses.push_back(fmt::format("{} of {} caught with the fault and clean without", reproduced,
                                  counted(run, "bug")));
  }
  if (const std::int64_t rest = count_of(reproductions) - run - count_of(reasons); rest > 0) {
    clauses.push_back(counted(rest, "bug") + " run only without a fault");
  }
  if (!reasons.empty()) {
    clauses.push_back(counted(count_of(reasons), "bug") + " skipped");
    if (reproductions.size() > 1) add_not_covered(page, std::span(reasons).first(1));
  }
  page.blank_line();
  page.line({verdict_word(judgement), {joined(clauses, "; ")}});
}

Judgement judgement_of(std::span<const Reproduction> reproductions, bool are_named) {
  Judgement worst = Judgement::Pass;
  for (const Reproduction& one : reproductions) {
    if (one.skipped.empty() && !one.ok()) return Judgement::Fail;
    if (!one.skipped.empty() && are_named) worst = Judgement::Unchecked;
  }
  return worst;
}

Json repro_json(std::span<const Reproduction> reproductions, Judgement judgement) {
  return json_document(judgement, {{"bugs", array_of(reproductions, reproduction_json)}});
}

Json bug_list_json(std::span<const KnownBug> bugs) {
  return json_document(true, {{"bugs", array_of(bugs, bug_json)}});
}

std::string repro_junit(std::span<const Reproduction> reproductions, std::string_view program) {
  JunitSuite suite{"repro"};
  for (const Reproduction& each : reproductions) suite.tests.push_back(test_of_bug(each, program));
  return junit_document({suite});
}

}  // namespace shardsim::sim
