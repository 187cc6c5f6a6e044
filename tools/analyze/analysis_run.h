#pragma once

#include <cstdint>
#include <string>

#include "shardsim/data/analyzer/analysis.h"
#include "tools/analyze/analysis_checks.h"

namespace shardsim::sim {

class MpiJob;

struct AnalysisRanks {
  std::int32_t world_size = 1;
  bool through_files = false;
  std::uint64_t schedule_seed = 0;
  MpiJob* job = nullptr;  ///< If given, the ranks are its processes instead of simulated ones.
};

/// Does the job on those ranks, and throws what any of them threw. Of a job's processes, only the
/// first gets the profile.
[[nodiscard]] analysis::Profile analyze_on_ranks(const analysis::Job& job,
                                                 const AnalysisRanks& ranks);

/// Runs the scenario in the simulator, on files in memory. `bug` is one of `analyzer_bugs`, or
/// empty.
[[nodiscard]] AnalysisObservations observe_analysis(const AnalysisScenario& scenario,
                                                    const std::string& bug = "",
                                                    std::uint64_t schedule_seed = 0);

}  // namespace shardsim::sim
