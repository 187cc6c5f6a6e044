#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "tools/analyze/analysis_scenario.h"
#include "tools/analyze/file_watch.h"

namespace shardsim::sim {

/// All that is seen of a run of the data analyzer.
struct AnalysisObservations {
  std::map<Rank, Range> shares;  ///< The samples that each rank took.
  std::vector<FileAccess> accesses;
  std::map<std::string, std::string> files;  ///< In the metrics' folders, at the end.
  std::vector<Finding> failures;             ///< Errors of ranks, and what the runtime found.
  std::string idle_bug;  ///< That was injected, and whose faulty part never ran.
};

struct AnalysisVerdict {
  std::vector<Finding> findings;
  std::int64_t compared = 0;
  std::string idle_bug;

  [[nodiscard]] bool ok() const { return findings.empty(); }
  [[nodiscard]] Judgement judgement() const {
    if (!ok()) return Judgement::Fail;
    return idle_bug.empty() ? Judgement::Pass : Judgement::Unchecked;
  }
};

[[nodiscard]] AnalysisVerdict judge_analysis(const AnalysisScenario& scenario,
                                             const AnalysisObservations& seen);

}  // namespace shardsim::sim
