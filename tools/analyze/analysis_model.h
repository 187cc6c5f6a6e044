#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardsim::sim::oracle {

/// By sample, then by feature.
using AnalysedSamples = std::vector<std::vector<std::vector<std::int64_t>>>;

/// The bytes of every file that an analysis must write, by its path within the folder. It holds
/// everything in maps, and shares no code with the analyzer.
[[nodiscard]] std::map<std::string, std::string> expected_analysis_files(
    AnalysedSamples samples, const std::vector<std::string>& metrics, std::int64_t num_embeddings);

}  // namespace shardsim::sim::oracle
