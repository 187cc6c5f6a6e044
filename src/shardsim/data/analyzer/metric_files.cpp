#include "shardsim/data/analyzer/metric_files.h"

#include <algorithm>

#include "shardsim/core/error.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

void add_each_as_item(IndexedDatasetBuilder& builder, std::span<const std::int64_t> values) {
  builder.add_items(values, std::vector<std::int64_t>(values.size(), 1));
}

/// The place, among `count` sorted values, of the first that `percent` of them do not exceed.
std::int64_t place_of_percentile(std::int64_t count, std::int64_t percent) {
  return count - 1 - share_of(count, 100 - percent, 100);
}

/// Calls `visit` for each id that occurs or, given `num_embeddings`, for each row.
template <typename Visit>
void visit_frequencies(const FeatureProfile& feature, std::int64_t num_embeddings, Visit visit) {
  std::int64_t row = 0;
  for (const IdCount& entry : feature.frequencies) {
    while (num_embeddings > 0 && row++ < entry.id) visit(IdCount{row - 1, 0});
    visit(entry);
  }
  while (row < num_embeddings) visit(IdCount{row++, 0});
}

void write_frequency_field(StagedFiles& staged, const std::string& prefix,
                           const std::vector<FeatureProfile>& features, std::int64_t num_embeddings,
                           std::int64_t IdCount::*field) {
  std::int64_t least = 0;
  std::int64_t most = 0;
  for (const FeatureProfile& feature : features) {
    visit_frequencies(feature, num_embeddings, [&](const IdCount& entry) {
      least = std::min(least, entry.*field);
      most = std::max(most, entry.*field);
    });
  }
  IndexedDatasetBuilder builder(staged, prefix, fitting_type(least, most));
  std::vector<std::int64_t> batch;
  for (const FeatureProfile& feature : features) {
    builder.add_length(num_embeddings > 0 ? num_embeddings : count_of(feature.frequencies));
    visit_frequencies(feature, num_embeddings, [&](const IdCount& entry) {
      batch.push_back(entry.*field);
      if (count_of(batch) < staged.workspace().batch_size) return;
      builder.add_elements(batch);
      batch.clear();
    });
  }
  builder.add_elements(batch);
  builder.finalize();
}

}  // namespace

std::string stem_of(Metric metric) { return name_of_metric(metric) + "/" + name_of_metric(metric); }

PerSampleFiles::PerSampleFiles(StagedFiles& staged, const MetricProfile& bounds,
                               std::int64_t sample_count)
    : staged_(staged),
      profile_(bounds),
      sample_count_(sample_count),
      stem_(stem_of(bounds.metric)),
      sample_to_metric_(staged, stem_ + "_sample_to_metric",
                        fitting_type(bounds.least, bounds.most)),
      index_to_metric_(staged, stem_ + "_index_to_metric", fitting_type(bounds.least, bounds.most)),
      index_to_sample_(staged, stem_ + "_index_to_sample", fitting_type(0, sample_count - 1)) {}

void PerSampleFiles::add_by_sample(std::span<const std::int64_t> values) {
  add_each_as_item(sample_to_metric_, values);
  listed_count_ += count_of(values);
}

void PerSampleFiles::add_by_value(std::span<const std::int64_t> pairs) {
  const std::int64_t median_place = place_of_percentile(sample_count_, 50);
  const std::int64_t high_place = place_of_percentile(sample_count_, 99);
  std::vector<std::int64_t> new_values;
  std::vector<std::int64_t> samples;
  for (std::size_t i = 0; i < pairs.size(); i += 2, ++sorted_count_) {
    const std::int64_t value = pairs[i];
    if (sorted_count_ == 0 || value != latest_value_) {
      SHARDSIM_ASSERT(sorted_count_ == 0 || value > latest_value_);
      if (sorted_count_ > 0) index_to_sample_.add_length(latest_value_count_);
      new_values.push_back(value);
      latest_value_ = value;
      latest_value_count_ = 0;
    }
    ++latest_value_count_;
    samples.push_back(pairs[i + 1]);
    if (sorted_count_ == median_place) profile_.median = value;
    if (sorted_count_ == high_place) profile_.percentile_99 = value;
  }
  profile_.distinct_count += count_of(new_values);
  add_each_as_item(index_to_metric_, new_values);
  index_to_sample_.add_elements(samples);
}

MetricProfile PerSampleFiles::finalize() {
  require_size("measured samples", listed_count_, sample_count_);
  require_size("sorted samples", sorted_count_, sample_count_);
  index_to_sample_.add_length(latest_value_count_);
  sample_to_metric_.finalize();
  index_to_metric_.finalize();
  index_to_sample_.finalize();
  write_percentiles();
  return profile_;
}

// How many lists to join depends on their number, which only the finished dataset can tell.
void PerSampleFiles::write_percentiles() {
  const IndexedDataset lists(*staged_.workspace().files,
                             staged_.draft_path(stem_ + "_index_to_sample"));
  IndexedDatasetBuilder joined(staged_, stem_ + "_index_to_sample_percentile_merged", lists.type());
  const std::int64_t lists_per_item = std::max<std::int64_t>(1, lists.item_count() / 100);
  std::int64_t list_count = 0;
  std::int64_t length = 0;
  lists.scan_lengths([&](std::span<const std::int64_t> lengths) {
    for (const std::int64_t next : lengths) {
      length += next;
      if (++list_count % lists_per_item != 0 && list_count != lists.item_count()) continue;
      joined.add_length(length);
      length = 0;
    }
  });
  lists.scan_elements([&](std::span<const std::int64_t> samples) { joined.add_elements(samples); });
  joined.finalize();
}

void write_frequencies(StagedFiles& staged, const std::string& stem,
                       const std::vector<FeatureProfile>& features, std::int64_t num_embeddings) {
  write_frequency_field(staged, stem + "_metric_value", features, num_embeddings, &IdCount::count);
  write_frequency_field(staged, stem + "_ids", features, num_embeddings, &IdCount::id);
}

}  // namespace shardsim::analysis
