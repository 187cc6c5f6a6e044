#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/report/page.h"
#include "shardsim/runner/run.h"

namespace shardsim::sim {

/// What became of a scenario on one world size.
struct WorldReport {
  RunResult result;  ///< Of the first schedule that failed, or else of the first.
  std::int64_t schedule_count = 1;
  std::int64_t interleaving_count = 1;  ///< How many of the schedules differed.
  /// Reasons to fail that are no check's finding, such as a required check that was skipped.
  std::vector<std::string> unmet;
  std::vector<std::string> replay;  ///< The arguments that repeat the run, from "run" on.

  [[nodiscard]] bool ok() const { return result.ok && unmet.empty(); }
  /// By a target that does not support it, which is neither a pass nor a failure.
  [[nodiscard]] bool was_skipped() const {
    return !result.verdict.unsupported.empty() && result.verdict.findings.empty();
  }
};

struct RunReport {
  std::string scenario;
  bool metadata_only = false;
  std::int32_t usual_world_size = 0;  ///< The scenario's own, whose shards a sweep shows.
  std::vector<WorldReport> worlds;    ///< At least one.
  double seconds = 0;

  [[nodiscard]] bool ok() const {
    for (const WorldReport& world : worlds) {
      if (!world.ok()) return false;
    }
    return true;
  }

  [[nodiscard]] bool has_failure() const {
    for (const WorldReport& world : worlds) {
      if (!world.ok() && !world.was_skipped()) return true;
    }
    return false;
  }
};

/// The first that is not ok, or else the scenario's own, or else the last.
[[nodiscard]] const WorldReport& world_to_show(const RunReport& report);

/// "backend sim, device cpu, SIMD AVX2", and the injected bug; or the target.
[[nodiscard]] std::string describe_implementation(const RunResult& result);

/// Replay commands start with `program`.
void add_run_report(Page& page, const RunReport& report, std::string_view program);

}  // namespace shardsim::sim
