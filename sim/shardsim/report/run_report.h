#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/report/page.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {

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
  /// Of the world that read the most rows, if the samples came from files.
  [[nodiscard]] std::optional<DataSummary> data() const;
};

/// What the verdict leaves open, a line each: skipped checks, features that no step reached, and
/// what the import of the model assumed.
[[nodiscard]] std::vector<std::string> not_covered_by(const RunReport& report);

/// The first with the verdict of the whole, or after a pass the scenario's own, or else the last.
[[nodiscard]] const WorldReport& world_to_show(const RunReport& report);

/// "backend sim, device cpu, SIMD AVX2", and the injected bug; or the target.
[[nodiscard]] std::string describe_implementation(const RunResult& result);

/// Replay commands start with `program`.
void add_run_report(Page& page, const RunReport& report, std::string_view program);

}  // namespace shardsim::sim
