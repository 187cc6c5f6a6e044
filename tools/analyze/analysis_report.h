#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/data/analyzer/plan_advice.h"
#include "shardsim/os/json_values.h"
#include "shardsim/readers/sample_reader.h"
#include "shardsim/report/page.h"
#include "tools/analyze/analysis_checks.h"

namespace shardsim::sim {

struct AdvisedPlan {
  analysis::PlanAdvice advice;
  std::vector<std::string> overrides;  ///< That make the scenario follow the advice.
  std::vector<std::string> command;    ///< The arguments that show its plan.
};

struct AnalysisReport {
  std::vector<std::string> files;  ///< As they were given.
  std::string directory;
  std::string group_by;
  std::string mode;     ///< "sort", "through_files", "worker" or "merge".
  std::string backend;  ///< Of the first two modes.
  std::int32_t world_size = 0;
  analysis::Worker worker;
  Range share;  ///< Of a worker.
  bool is_share_of_files = false;
  std::vector<std::string> metrics;
  /// A worker's has only the number of samples: of all, or of its own if it took whole files.
  analysis::Profile profile;
  std::optional<DataSummary> data;  ///< Absent for a worker that had nothing to read.
  std::optional<AdvisedPlan> plan;
  std::vector<std::string> warnings;
};

void add_analysis_report(Page& page, const AnalysisReport& report, std::string_view program);
[[nodiscard]] Json analysis_json(const AnalysisReport& report);

void add_analysis_verdict(Page& page, const AnalysisVerdict& verdict);
[[nodiscard]] Json analysis_verdict_json(const AnalysisVerdict& verdict);

}  // namespace shardsim::sim
