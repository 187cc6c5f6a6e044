#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/exchange.h"
#include "shardsim/data/analyzer/indexed_builder.h"
#include "shardsim/data/analyzer/measures.h"

// The datasets that an analysis writes, in a folder for each metric.
namespace shardsim::analysis {

[[nodiscard]] std::vector<FeatureProfile> profiles_of(const Job& job,
                                                      const std::vector<FeatureTally>& tallies);

/// Writes `stem`_metric_value, with an item of counts for each feature, and `stem`_ids, with what
/// they count. Given `num_embeddings`, the counts are by row instead, and so are the ids.
void write_frequencies(StagedFiles& staged, const std::string& stem,
                       const std::vector<FeatureProfile>& features, std::int64_t num_embeddings);

/// The end of every analysis, on all its ranks: sorts their metrics of their `samples`, and has
/// rank 0 write all the files. There, the tallies and the note must be those of all samples.
[[nodiscard]] std::optional<Profile> write_results(const Job& job, Exchange& ranks, Range samples,
                                                   std::int64_t sample_count,
                                                   const Measurements& own);

}  // namespace shardsim::analysis
