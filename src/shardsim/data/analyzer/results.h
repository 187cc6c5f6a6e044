#pragma once

#include <optional>
#include <vector>

#include "shardsim/data/analyzer/exchange.h"
#include "shardsim/data/analyzer/measures.h"

namespace shardsim::analysis {

[[nodiscard]] std::vector<FeatureProfile> profiles_of(const Job& job,
                                                      const std::vector<FeatureTally>& tallies);

/// The end of every analysis, on all its ranks: sorts their metrics of their `samples`, and has
/// rank 0 write all the files. There, the tallies and the note must be those of all samples.
[[nodiscard]] std::optional<Profile> write_results(const Job& job, Exchange& ranks, Range samples,
                                                   std::int64_t sample_count,
                                                   const Measurements& own);

}  // namespace shardsim::analysis
