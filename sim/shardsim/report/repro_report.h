#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/report/page.h"

namespace shardsim::sim {

/// A library bug is a faulty part, which is injected. A usage bug is a mistake in the scenario.
enum class BugKind : std::uint8_t { Library, Usage };

/// A publicly reported bug, as its folder under fixtures/bugs/ tells it.
struct KnownBug {
  std::string id;
  std::string source;
  BugKind kind = BugKind::Library;
  bool injectable = false;
  std::string title;
  std::string mistake;
  std::string right;
  std::string expected_check;
  std::vector<std::string> expected_words;  ///< All are in one finding of that check.
  std::string faulty_scenario;              ///< A path.
  std::string clean_scenario;               ///< The same path, unless the scenario is the mistake.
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

  /// The finding that the bug's folder expects, or null.
  [[nodiscard]] const Finding* expected_finding() const;
  /// The distinct checks that found something in the faulty run.
  [[nodiscard]] std::vector<std::string> caught_by() const;
  [[nodiscard]] bool ok() const { return expected_finding() != nullptr && clean.ok; }
};

[[nodiscard]] std::string name_of_kind(BugKind kind);

void add_bug_list(Page& page, std::span<const KnownBug> bugs);
/// What went wrong, the finding with the fault, and the run without it.
void add_story(Page& page, const Reproduction& reproduction, std::string_view program);
/// A row per bug.
void add_repro_table(Page& page, std::span<const Reproduction> reproductions);
void add_repro_verdict(Page& page, std::span<const Reproduction> reproductions);

}  // namespace shardsim::sim
