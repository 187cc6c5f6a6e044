#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// Whose mistake it was: a library's, or its user's.
enum class BugKind : std::uint8_t { Library, Usage };

/// How the mistake is repeated here.
enum class BugForm : std::uint8_t {
  Substitute,  ///< By a faulty part, which is injected.
  Analyzer,    ///< By a faulty part of the data analyzer, in a scenario of its own kind.
  Scenario,    ///< By the scenario itself.
  Program,     ///< By a PyTorch script, whose argument is "faulty" or "fixed".
  Patch,       ///< By a change to the library's source, which this program cannot run.
  Absent,      ///< Not at all, since this design has no such way to go wrong.
};

/// Overrides under which the fault does no harm.
struct NearMiss {
  std::string why;
  std::vector<std::string> overrides;
};

/// How a program is launched, on 1 to 4 ranks unless it spawns its own.
struct LaunchFacts {
  bool spawns = false;
  bool checks_parity = false;
  std::vector<std::int32_t> fails_on;  ///< The world sizes on which the faulty form goes wrong.
  /// The last line that the fixed form prints: one for all world sizes, or one for each.
  std::vector<std::string> prints;
};

/// A bug, as its folder under fixtures/bugs/ or fixtures/programs/ tells it.
struct KnownBug {
  std::string id;
  std::string source;  ///< Its public report. A program may have none.
  BugKind kind = BugKind::Library;
  BugForm form = BugForm::Substitute;
  std::string title;
  std::string mistake;
  std::string right;
  std::string note;  ///< Where the fixture departs from the report, or why the bug is absent.
  std::string expected_check;
  std::vector<std::string> expected_words;  ///< All are in one finding of that check.
  std::string faulty_scenario;              ///< A path.
  std::string clean_scenario;               ///< The same path, unless the scenario is the mistake.
  std::optional<NearMiss> near_miss;
  LaunchFacts launch;

  [[nodiscard]] bool has_faulty_run() const {
    return form != BugForm::Patch && form != BugForm::Absent;
  }
};

/// One run of a bug's scenario. A refusal is a finding of preflight.
struct Trial {
  bool ok = false;
  std::vector<Finding> findings;
  std::int64_t compared = 0;
  std::string implementation;       ///< Empty after a refusal.
  std::vector<std::string> replay;  ///< The arguments that repeat it.
};

struct Reproduction {
  KnownBug bug;
  Trial faulty;
  Trial clean;
  std::optional<Trial> near_miss;
  std::string skipped;  ///< Why it could not be run here, if so.

  /// The finding that the bug's folder expects, or null.
  [[nodiscard]] const Finding* expected_finding() const;
  /// The distinct checks that found something in the faulty run.
  [[nodiscard]] std::vector<std::string> caught_by() const;
  [[nodiscard]] bool ok() const;
};

[[nodiscard]] std::string name_of_kind(BugKind kind);
/// "substitute", "analyzer", "scenario", "program" or "patch"; an absent bug is "harmless" usage or
/// an "impossible" fault.
[[nodiscard]] std::string name_of_form(const KnownBug& bug);

void add_bug_list(Page& page, std::span<const KnownBug> bugs);
/// What went wrong, the finding with the fault, and the run without it.
void add_story(Page& page, const Reproduction& reproduction, std::string_view program);
/// A row per bug.
void add_repro_table(Page& page, std::span<const Reproduction> reproductions);
/// The counts by kind and form, and whether all went as the fixtures say.
void add_repro_verdict(Page& page, std::span<const Reproduction> reproductions,
                       Judgement judgement);

/// A bug that was skipped leaves the question open only if it was asked for by name.
[[nodiscard]] Judgement judgement_of(std::span<const Reproduction> reproductions, bool are_named);
[[nodiscard]] Json repro_json(std::span<const Reproduction> reproductions, Judgement judgement);
[[nodiscard]] Json bug_list_json(std::span<const KnownBug> bugs);
/// A test for each bug.
[[nodiscard]] std::string repro_junit(std::span<const Reproduction> reproductions,
                                      std::string_view program);

}  // namespace shardsim::sim
