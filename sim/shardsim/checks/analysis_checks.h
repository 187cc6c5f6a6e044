#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/runtime/file_watch.h"
#include "shardsim/scenario/analysis_scenario.h"

namespace shardsim::sim {

/// All that is seen of a run of the data analyzer.
struct AnalysisObservations {
  std::map<Rank, Range> shares;  ///< The samples that each rank took.
  std::vector<FileAccess> accesses;
  std::map<std::string, std::string> files;  ///< In the metrics' folders, at the end.
  std::vector<Finding> failures;             ///< Errors of ranks, and what the runtime found.
};

struct AnalysisVerdict {
  std::vector<Finding> findings;
  std::int64_t compared = 0;

  [[nodiscard]] bool ok() const { return findings.empty(); }
};

[[nodiscard]] AnalysisVerdict judge_analysis(const AnalysisScenario& scenario,
                                             const AnalysisObservations& seen);

}  // namespace shardsim::sim
