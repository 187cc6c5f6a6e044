#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/os/json_values.h"
#include "shardsim/verify/run.h"

// The documents of --json. That of a run is also what the terminal, JUnit and HTML reports read, so
// a field that document.cpp writes is there for all of them.
namespace shardsim::sim {

inline constexpr std::int64_t kJsonFormat = 1;

/// `members`, after the "format" and "ok" that every command's document starts with.
[[nodiscard]] Json json_document(bool ok, Json members);
/// The same with a "verdict".
[[nodiscard]] Json json_document(Judgement judgement, Json members);

[[nodiscard]] Json table_json(const TableSummary& table);
[[nodiscard]] Json findings_json(const std::vector<Finding>& findings,
                                 const std::vector<std::string>& replay);

/// What became of a scenario on one world size.
struct WorldReport {
  RunResult result;  ///< Of the first schedule that failed, or else of the first.
  std::int64_t schedule_count = 1;
  std::int64_t interleaving_count = 1;  ///< How many of the schedules differed.
  /// Reasons to fail that are no check's finding, such as a required check that was skipped.
  std::vector<std::string> unmet;
  std::vector<std::string> replay;  ///< The arguments that repeat the run, from "run" on.

  [[nodiscard]] Judgement judgement() const;
};

struct RunReport {
  std::string scenario;
  bool metadata_only = false;
  std::int32_t usual_world_size = 0;  ///< The scenario's own, whose shards a sweep shows.
  std::vector<WorldReport> worlds;    ///< At least one.
  double seconds = 0;
  std::vector<std::string> import_notes;

  /// The worst of the worlds'.
  [[nodiscard]] Judgement judgement() const;
  /// The first world with the verdict of the whole; after a pass, the usual one or else the last.
  [[nodiscard]] const WorldReport& world_to_show() const;
};

struct RunDocument {
  Json json;

  // What --json leaves out.
  Judgement judgement = Judgement::Fail;
  double seconds = 0;
  std::vector<std::string> import_notes;
  std::int32_t shown_world_size = 0;
  std::vector<TableSummary> shown_tables;
};

/// A sweep can have millions of shards, so each run has its "tables" and "activity" only if
/// `lists_tables`.
[[nodiscard]] RunDocument document_of(const RunReport& report, bool lists_tables);
/// One element of "runs".
[[nodiscard]] Json run_json(const WorldReport& world, bool lists_tables);

/// `path` in a form that no command line takes for a flag.
[[nodiscard]] std::string path_argument(const std::string& path);
/// A run's "replay", starting with `program` in place of "shardsim".
[[nodiscard]] std::string replay_command(const Json& run, std::string_view program);
/// "backend sim, device cpu, SIMD AVX2", and the injected bug; or the target.
[[nodiscard]] std::string describe_implementation(const Json& run);
/// "on 1 rank" or "on 2..4, 8 ranks".
[[nodiscard]] std::string on_ranks(const std::vector<std::int32_t>& world_sizes);
/// A string, or "" for null.
[[nodiscard]] std::string text_or_empty(const Json& text);

}  // namespace shardsim::sim
