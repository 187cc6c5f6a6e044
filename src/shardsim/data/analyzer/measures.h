#pragma once

#include <cstdint>
#include <limits>
#include <unordered_map>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"

// What one worker finds in its samples.
namespace shardsim::analysis {

/// Sums over samples, for one feature.
struct FeatureTally {
  std::int64_t id_count = 0;
  std::int64_t longest_bag = 0;
  std::unordered_map<std::int64_t, std::int64_t> frequencies;  ///< If a metric needs them.

  [[nodiscard]] std::vector<IdCount> sorted_frequencies() const;
};

/// A per-sample metric of consecutive samples.
struct MetricValues {
  Metric metric;
  Spool values;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  std::int64_t most = std::numeric_limits<std::int64_t>::min();

  void add(std::int64_t value);
};

/// Throws InputError unless the job can be done. Returns it with `role` in its temporary names.
[[nodiscard]] Job checked_job(const Job& job, const std::string& role);

/// The worker's samples.
[[nodiscard]] Range take_share(const Job& job, Worker worker);

[[nodiscard]] std::vector<FeatureTally> tally_features(const Job& job, Range samples);

/// One without values for each of the job's per-sample metrics, in the order of the enum.
[[nodiscard]] std::vector<MetricValues> per_sample_metrics(const Job& job);

/// For Metric::IdRarity, `whole` must be the tallies of all the samples.
[[nodiscard]] std::vector<MetricValues> measure_samples(const Job& job, Range samples,
                                                        const std::vector<FeatureTally>& whole);

}  // namespace shardsim::analysis
