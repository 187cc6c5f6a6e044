#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/data/analyzer/id_counts.h"
#include "shardsim/data/analyzer/samples.h"

namespace shardsim {
class Communicator;
class Stream;
}  // namespace shardsim

// The data analyzer. It measures every sample and writes the files of DeepSpeed's, in a folder per
// metric; docs/analyzer.md describes them. Their bytes do not depend on how the work is divided.
namespace shardsim::analysis {

enum class Metric : std::uint8_t {
  Seqlen,       ///< Per sample: its number of ids.
  IdRarity,     ///< Per sample: the sum over its ids of round(100 log2(1 / the id's frequency)).
  IdFrequency,  ///< Accumulated: how often each id of each feature occurs.
};

inline constexpr std::array<std::string_view, 3> kMetricNames = {"seqlen", "id_rarity",
                                                                 "id_frequency"};

[[nodiscard]] std::string name_of_metric(Metric metric);
/// Throws InputError for an unknown name.
[[nodiscard]] Metric metric_named(std::string_view name);

/// The id, read as unsigned, modulo the number of rows.
[[nodiscard]] constexpr std::int64_t row_of_id(std::int64_t id, std::int64_t row_count) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(id) %
                                   static_cast<std::uint64_t>(row_count));
}

struct Worker {
  std::int32_t id = 0;
  std::int32_t count = 1;
};

/// Consecutive shares that differ by at most one sample. Some are empty if samples are too few.
[[nodiscard]] Range split_evenly(std::int64_t sample_count, Worker worker);

struct Job {
  const BlockSource* samples = nullptr;
  std::vector<Metric> metrics;  ///< In any order.
  /// If not 0, ids count modulo this, as a table's rows do, and frequencies are listed by row.
  std::int64_t num_embeddings = 0;
  Workspace workspace;
  /// Any rule will do whose shares follow each other and cover the samples.
  std::function<decltype(split_evenly)> split = split_evenly;
  /// Told of the samples, or files, that this worker takes, before it reads any.
  std::function<void(Range)> on_share;
  /// Told of how many samples those were, and of the source's note on them.
  std::function<void(std::int64_t, const std::string&)> on_share_read;
  /// Told often of what is being done, and of how many samples that has reached.
  std::function<void(const char*, std::int64_t)> on_progress;

  [[nodiscard]] bool wants(Metric metric) const;
};

struct FeatureProfile {
  std::string name;
  std::int64_t id_count = 0;
  std::int64_t longest_bag = 0;
  std::vector<IdCount> frequencies;  ///< By ascending id; empty without Metric::IdFrequency.
};

/// Of a per-sample metric. A percentile is the least value that this share does not exceed.
struct MetricProfile {
  Metric metric = Metric::Seqlen;
  std::int64_t distinct_count = 0;
  std::int64_t least = 0;
  std::int64_t median = 0;
  std::int64_t percentile_99 = 0;
  std::int64_t most = 0;
};

struct Profile {
  std::int64_t sample_count = 0;
  std::vector<FeatureProfile> features;
  std::vector<MetricProfile> metrics;
  std::string note;  ///< The source's, on all shares.
};

/// Every rank calls this with the same job. Each measures its share; the values are sample-sorted
/// across the ranks, and rank 0 alone writes them and gets the profile. Blocks until it has.
[[nodiscard]] std::optional<Profile> analyze(const Job& job, Stream& stream, Communicator& world);

/// Measures one worker's share, on its own, into the workspace's folder "parts", and returns it.
/// It reads no other share, except to count the ids for Metric::IdRarity.
Range write_part(const Job& job, Worker worker);

/// Makes the results from the parts of `worker_count` workers, or of as many as the parts say, and
/// reads no sample. Throws InputError, and changes nothing, if one is missing, damaged, or of other
/// data or settings.
[[nodiscard]] Profile merge_parts(const Job& job, std::optional<std::int32_t> worker_count = {});

/// As `analyze`, but nothing but barriers travels: each rank writes a part, and rank 0 merges them.
[[nodiscard]] std::optional<Profile> analyze_through_files(const Job& job, Stream& stream,
                                                           Communicator& world);

}  // namespace shardsim::analysis
