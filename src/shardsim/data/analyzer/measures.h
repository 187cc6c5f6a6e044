#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"

// What one worker finds in its samples.
namespace shardsim::analysis {

/// Sums over samples, for one feature.
struct FeatureTally {
  std::int64_t id_count = 0;
  std::int64_t longest_bag = 0;
  IdCounts frequencies;  ///< If a metric needs them.
};

/// A per-sample metric of consecutive samples.
struct MetricValues {
  Metric metric;
  Spool values;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  std::int64_t most = std::numeric_limits<std::int64_t>::min();

  void add(std::span<const std::int64_t> more);
};

struct Measurements {
  /// Of no samples yet.
  explicit Measurements(const Job& job);

  std::int64_t sample_count = 0;
  std::string note;  ///< The source's.
  std::vector<FeatureTally> tallies;
  std::vector<MetricValues> metrics;  ///< The job's per-sample ones, in the order of the enum.
  /// For Metric::IdRarity: the bags, each id as its index among its feature's frequencies, or as a
  /// code for that.
  Spool indexed_bags;
};

/// Throws InputError unless the job can be done. Returns it with `role` in its temporary names.
[[nodiscard]] Job checked_job(const Job& job, const std::string& role);
void require_samples(std::int64_t sample_count);

/// For messages: "samples" or "files", and the features' quoted names.
[[nodiscard]] const char* unit_of(const Job& job);
[[nodiscard]] std::string listed_features(const Job& job);

/// The worker's samples, or files.
[[nodiscard]] Range take_share(const Job& job, Worker worker);

/// Reads the share once. That gives everything but the values of Metric::IdRarity.
[[nodiscard]] Measurements measure_share(const Job& job, Range share);

/// Adds the ids of a share that is only counted.
void tally_share(const Job& job, Range share, std::vector<FeatureTally>& tallies);

/// Adds the values of Metric::IdRarity. `whole` is `own.tallies` with all other samples added.
void measure_rarity(const Job& job, const std::vector<FeatureTally>& whole, Measurements& own);

}  // namespace shardsim::analysis
