#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "shardsim/fuzz/coverage.h"
#include "shardsim/fuzz/generate/cases.h"
#include "shardsim/fuzz/worker.h"
#include "shardsim/verify/run.h"

// What becomes of one case, and how that gets from a worker to the campaign.
namespace shardsim::sim::fuzz {

/// What a case can fail besides the checks of a run.
inline constexpr std::string_view kCrash = "crash";
inline constexpr std::string_view kHang = "hang";
inline constexpr std::string_view kDeterminism = "determinism";
inline constexpr std::string_view kProtocol = "protocol";

using Runner = std::function<RunResult(const Scenario&, const RunOptions&)>;

struct Outcome {
  std::string check;  ///< The first that failed; empty if all held.
  std::string message;
  bool was_refused = false;  ///< By preflight, so nothing ran.
  bool was_rerun = false;
  bool needs_next_schedule = false;  ///< It failed only under the schedule seed after its own.
  Reach reach;
  std::string kind;         ///< Of the finding.
  std::string unsupported;  ///< Why a target did not run it, if so.
  bool was_emulated = false;
  bool has_run_fault = false;
  std::vector<Unchecked> unchecked;
  std::vector<Warning> warnings;

  [[nodiscard]] bool failed() const { return !check.empty(); }
};

/// Runs the case in this process. Only an EnvironmentError is thrown.
[[nodiscard]] Outcome examine(const Case& given, const std::string& inject, const Runner& run);

/// For a worker: what `examine` returns or throws, as a message.
[[nodiscard]] Message answer_with(const std::function<Outcome()>& examination);

/// A worker's death is a failure. Throws the worker's EnvironmentError.
[[nodiscard]] Outcome outcome_of(const Reply& reply);

}  // namespace shardsim::sim::fuzz
