#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/fuzz/outcome.h"
#include "shardsim/fuzz/shrink/shrink.h"

namespace shardsim::sim::fuzz {

struct CampaignOptions {
  CaseSpace space;
  std::int64_t case_count = std::numeric_limits<std::int64_t>::max();
  std::optional<std::chrono::milliseconds> duration;  ///< After which no case is started.
  std::string inject;
  std::int32_t worker_count = 1;
  std::chrono::milliseconds case_time_limit{60'000};
  bool stops_at_failure = false;
  bool shrinks = true;
  bool has_target = false;    ///< `run` talks to an outside program, whose runs cost far more.
  Runner run = run_scenario;  ///< Called in the workers.
  /// Called several times a second, with a way to describe the progress. False ends the campaign.
  std::function<bool(const std::function<std::string()>&)> proceed = [](const auto&) {
    return true;
  };
};

/// The first case that failed a check, or that met a kind of error in a target.
struct Failure {
  std::string check;
  std::string message;  ///< Of `smallest`.
  std::int64_t case_number = 0;
  std::int64_t case_count = 1;  ///< That failed this check first.
  Case smallest;
  CaseSize size;
  CaseSize original_size;
  std::int64_t shrink_runs = 0;
  bool needs_fault = false;  ///< It was shown to pass without the injected bug.
  std::string remark;        ///< Something that limits what the failure shows.
  std::string kind;
  std::string script;  ///< The target's, if it wrote one.
  std::string script_suffix;
};

struct CampaignResult {
  std::int64_t case_count = 0;  ///< Cases 0 to this, less one, were run.
  std::int64_t rerun_count = 0;
  std::int64_t emulated_count = 0;  ///< That ran to a verdict on cuda-emu.
  double seconds = 0;               ///< Without shrinking.
  bool was_interrupted = false;
  bool has_run_fault = false;        ///< Some case ran the faulty part of the injected bug.
  std::vector<Unchecked> unchecked;  ///< What the model of `around` asks for, and never happened.
  std::vector<Warning> warnings;     ///< About that model.
  CoverageSummary coverage;
  std::vector<Failure> failures;  ///< By case number.
  /// How many of the cases a target did not run, for each reason.
  std::map<std::string, std::int64_t> skipped;

  [[nodiscard]] std::int64_t skipped_count() const;
};

/// A target's worker has no limit on memory, which the target would inherit. Nor has a GPU's,
/// since CUDA reserves far more than it uses.
[[nodiscard]] WorkerLimits limits_of(const CampaignOptions& options, std::int32_t worker_count);

/// Runs the cases in worker processes, and then shrinks the failures. Unless a duration or
/// `proceed` ends it, the result does not depend on the number of workers.
[[nodiscard]] CampaignResult run_campaign(const CampaignOptions& options);

}  // namespace shardsim::sim::fuzz
