#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"
#include "shardsim/data/analyzer/indexed_builder.h"

// The datasets in a metric's folder.
namespace shardsim::analysis {

/// Writes the four datasets of a per-sample metric, from its values in two orders.
class PerSampleFiles {
 public:
  /// `bounds` has the metric, and its least and its greatest value.
  PerSampleFiles(StagedFiles& staged, const MetricProfile& bounds, std::int64_t sample_count);

  /// The values of the next samples.
  void add_by_sample(std::span<const std::int64_t> values);
  /// The next pairs of a value and its sample, in ascending order.
  void add_by_value(std::span<const std::int64_t> pairs);
  [[nodiscard]] MetricProfile finalize();

 private:
  void write_percentiles();

  StagedFiles& staged_;
  MetricProfile profile_;
  std::int64_t sample_count_;
  std::string stem_;
  IndexedDatasetBuilder sample_to_metric_;
  IndexedDatasetBuilder index_to_metric_;
  IndexedDatasetBuilder index_to_sample_;
  std::int64_t listed_count_ = 0;
  std::int64_t sorted_count_ = 0;
  std::int64_t latest_value_ = 0;
  std::int64_t latest_value_count_ = 0;
};

/// Writes `stem`_metric_value, with an item of counts for each feature, and `stem`_ids, with what
/// they count. Given `num_embeddings`, the counts are by row instead, and so are the ids.
void write_frequencies(StagedFiles& staged, const std::string& stem,
                       const std::vector<FeatureProfile>& features, std::int64_t num_embeddings);

/// "seqlen/seqlen".
[[nodiscard]] std::string stem_of(Metric metric);

}  // namespace shardsim::analysis
