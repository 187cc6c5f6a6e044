#include "tools/explain/explain_report.h"

#include <fmt/core.h>

#include <sstream>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"
#include "shardsim/report/document.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/terminal.h"
#include "tools/torchrec/printed_plan_report.h"

namespace shardsim::explain {
namespace {

using sim::Tone;

constexpr std::int64_t kMostCauseLines = 20;
constexpr std::int64_t kMostChainLines = 8;
constexpr std::int64_t kMostNoteLines = 8;
constexpr std::size_t kMostLaterCauses = 2;

/// Each line of `text` keeps its own indent.
void add_lines(sim::Page& page, const std::string& text, std::int64_t most, Tone tone) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const auto indent =
        static_cast<std::int64_t>(2 + std::min<std::size_t>(line.find_first_not_of(' '), 2));
    std::int64_t hang = 0;
    for (const std::string& part : wrapped(trim_blanks(line), page.width() - indent - 4)) {
      if (most-- == 0) return page.line({{"… --json has the rest", Tone::Quiet}}, 2);
      page.line({{part, tone}}, indent + std::exchange(hang, 4));
    }
  }
}

template <typename Notes>
void add_notes(sim::Page& page, const char* title, const Notes& notes, Tone tone) {
  std::string text;
  for (const auto& note : notes) text += note.message + "\n";
  if (text.empty()) return;
  page.heading(title);
  add_lines(page, text, kMostNoteLines, tone);
}

std::string describe_blame(const Cause& cause) {
  const std::vector<Rank>& ranks = cause.finding.ranks;
  if (ranks.empty())
    return cause.finding.table.empty() ? "no rank can be named" : "in the printed plan";
  // Libraries raise on healthy ranks too, to report another's fault.
  if (cause.finding.check == "rank-error") return "on " + describe_ranks(ranks);
  if (cause.is_tie)
    return "a tie, so no majority says who is at fault; look at " + describe_ranks(ranks);
  return describe_ranks(ranks) + (ranks.size() == 1 ? " is at fault" : " are at fault");
}

std::string describe_evidence(const Explanation& explanation) {
  std::vector<std::string> kinds;
  if (explanation.dump_count > 0) kinds.push_back(counted(explanation.dump_count, "dump"));
  if (explanation.log_count > 0) kinds.push_back(counted(explanation.log_count, "log"));
  if (kinds.empty()) kinds.emplace_back("empty dumps");
  if (explanation.heard.empty()) return joined(kinds, " and ");
  return fmt::format("{}, from {} of {}", joined(kinds, " and "),
                     with_commas(count_of(explanation.heard)),
                     counted(explanation.world_size, "rank"));
}

std::string headline_of(const Explanation& explanation) {
  switch (explanation.judgement()) {
    case sim::Judgement::Fail:
      return explanation.causes[0].finding.check + ": " + describe_blame(explanation.causes[0]);
    case sim::Judgement::Unchecked:
      return "the evidence is too thin to name a rank, or to clear the job";
    case sim::Judgement::Pass:
      break;
  }
  return fmt::format("{} agree on {}, and none lacks a call",
                     counted(explanation.world_size, "rank"),
                     counted(explanation.call_count, "recorded call"));
}

void add_causes(sim::Page& page, const std::vector<Cause>& causes) {
  if (causes.empty()) return;
  page.heading(causes[0].finding.check, describe_blame(causes[0]));
  add_lines(page, causes[0].finding.message, kMostCauseLines, Tone::Plain);
  if (causes.size() == 1) return;
  page.heading("Also", causes.size() > kMostLaterCauses + 1
                           ? fmt::format("--json has all {}", causes.size())
                           : "");
  for (const Cause& cause :
       std::span(causes).subspan(1, std::min(causes.size() - 1, kMostLaterCauses))) {
    const std::string& message = cause.finding.message;
    add_lines(page, cause.finding.check + ": " + message.substr(0, message.find('\n')), 3,
              Tone::Plain);
  }
}

}  // namespace

void add_report(sim::Page& page, const Explanation& explanation, std::string_view program) {
  page.heading(explanation.subject, describe_evidence(explanation));
  add_causes(page, explanation.causes);
  if (!explanation.chain.empty()) {
    page.heading("Waits");
    std::string text = explanation.chain;
    if (explanation.causes.empty())
      text += sim::runtime::describe_places(explanation.waits[0].places);
    add_lines(page, text, explanation.causes.empty() ? kMostCauseLines : kMostChainLines,
              Tone::Plain);
  }
  if (explanation.plan) {
    page.heading("Printed plan", "`plan` shows it");
    add_lines(page, sim::describe_printed_verdict(*explanation.plan), 2, Tone::Plain);
  }
  add_notes(page, "Warnings", explanation.warnings, Tone::Caution);
  add_notes(page, "Unchecked", explanation.unchecked, Tone::Caution);
  add_notes(page, "Not covered", explanation.not_covered, Tone::Quiet);
  page.blank_line();
  page.line({sim::verdict_word(explanation.judgement()), {headline_of(explanation)}});
  page.line({{"To run it on a laptop, add its arguments to: ", Tone::Quiet},
             {shell_command(program, explanation.reproduce)}});
}

Json json_of(const Explanation& explanation) {
  Json findings = Json::array();
  for (const Cause& cause : explanation.causes) {
    findings.push_back(sim::findings_json({cause.finding}, explanation.reproduce).at(0));
    findings.back()["tie"] = cause.is_tie;
    if (cause.is_tie) {
      findings.back()["message"] =
          cause.finding.message + "\nIt is a tie, so no majority says who is at fault.";
    }
  }
  const auto wait_json = [](const Wait& wait) -> Json {
    return {{"call", wait.call},
            {"waiting", wait.waiting},
            {"absent", wait.absent},
            {"unknown", wait.unknown}};
  };
  return sim::json_document(
      explanation.judgement(),
      {{"world_size", explanation.world_size},
       {"ranks", explanation.heard},
       {"dumps", explanation.dump_count},
       {"logs", explanation.log_count},
       {"compared_calls", explanation.call_count},
       {"findings", std::move(findings)},
       {"waits", array_of(explanation.waits, wait_json)},
       {"warnings", notes_json(explanation.warnings)},
       {"unchecked", notes_json(explanation.unchecked)},
       {"not_covered", notes_json(explanation.not_covered)},
       {"plan", explanation.plan ? sim::printed_plan_json(*explanation.plan) : Json()},
       {"reproduce", shell_command("shardsim", explanation.reproduce)}});
}

std::string html_of(const Explanation& explanation, std::string_view program) {
  sim::Page plain(sim::Style{});
  add_report(plain, explanation, program);
  Json document = json_of(explanation);
  document.erase("plan");
  for (Json& finding : document["findings"]) finding.erase("where");
  return sim::html::page_of(std::move(document),
                            {{"command", "explain"},
                             {"subject", explanation.subject},
                             {"headline", headline_of(explanation)},
                             {"evidence", describe_evidence(explanation)},
                             {"reproduce", shell_command(program, explanation.reproduce)}},
                            plain);
}

}  // namespace shardsim::explain
