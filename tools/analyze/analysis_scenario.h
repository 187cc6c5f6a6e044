#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/core/random.h"

namespace shardsim::sim {

/// A run of the data analyzer on made-up samples. docs/analyzer.md has the keys.
struct AnalysisScenario {
  std::int32_t world_size = 2;
  bool through_files = false;
  /// If given, the rank at place i is started as independent worker i, and a merge comes after.
  std::vector<Rank> worker_ranks;
  std::vector<std::string> metrics = {"seqlen"};
  std::int64_t num_embeddings = 0;
  std::int64_t batch_size = std::int64_t{1} << 16;

  std::uint64_t seed = 1;
  std::int64_t samples = 8;
  std::int64_t features = 1;
  std::int64_t max_bag_length = 4;
  std::int64_t id_range = 16;  ///< 0: any 64-bit pattern.
};

/// Reads TOML, with overrides as for any scenario. Throws InputError.
[[nodiscard]] AnalysisScenario load_analysis_scenario(const std::string& path,
                                                      const std::vector<std::string>& overrides);

/// A small one, often with more ranks than samples, or with batches so small that all is spilled.
[[nodiscard]] AnalysisScenario generate_analysis_scenario(Random random);

/// By sample, then by feature. Low ids are the commoner.
[[nodiscard]] std::vector<std::vector<std::vector<std::int64_t>>> samples_of(
    const AnalysisScenario& scenario);

}  // namespace shardsim::sim
