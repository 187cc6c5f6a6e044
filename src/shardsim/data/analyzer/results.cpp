#include "shardsim/data/analyzer/results.h"

#include <algorithm>

#include "shardsim/core/error.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

void add_each_as_item(IndexedDatasetBuilder& builder, std::span<const std::int64_t> values) {
  builder.add_elements(values);
  builder.add_length(1, count_of(values));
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

std::string stem_of(Metric metric) { return name_of_metric(metric) + "/" + name_of_metric(metric); }

/// Writes the four datasets of a per-sample metric, from its values in two orders.
class PerSampleFiles {
 public:
  /// `bounds` has the metric, and its least and its greatest value.
  PerSampleFiles(StagedFiles& staged, const MetricProfile& bounds, std::int64_t sample_count)
      : staged_(staged),
        profile_(bounds),
        sample_count_(sample_count),
        stem_(stem_of(bounds.metric)),
        sample_to_metric_(staged, stem_ + "_sample_to_metric",
                          fitting_type(bounds.least, bounds.most)),
        index_to_metric_(staged, stem_ + "_index_to_metric",
                         fitting_type(bounds.least, bounds.most)),
        index_to_sample_(staged, stem_ + "_index_to_sample", fitting_type(0, sample_count - 1)),
        percentile_merged_(staged, stem_ + "_index_to_sample_percentile_merged",
                           fitting_type(0, sample_count - 1)) {}

  /// The values of the next samples.
  void add_by_sample(std::span<const std::int64_t> values) {
    add_each_as_item(sample_to_metric_, values);
    listed_count_ += count_of(values);
  }

  /// The next pairs of a value and its sample, in ascending order.
  void add_by_value(std::span<const std::int64_t> pairs) {
    const std::int64_t count = count_of(pairs) / 2;
    std::vector<std::int64_t> new_values;
    samples_.resize(count);
    for (std::int64_t i = 0; i < count;) {
      const std::int64_t value = pairs[2 * i];
      if (sorted_count_ + i == 0 || value != latest_value_) {
        SHARDSIM_ASSERT(sorted_count_ + i == 0 || value > latest_value_);
        if (sorted_count_ + i > 0) index_to_sample_.add_length(latest_value_count_);
        new_values.push_back(value);
        latest_value_ = value;
        latest_value_count_ = 0;
      }
      const std::int64_t first = i;
      for (; i < count && pairs[2 * i] == value; ++i) samples_[i] = pairs[2 * i + 1];
      latest_value_count_ += i - first;
    }
    const auto note_percentile = [&](std::int64_t percent, std::int64_t& value) {
      const std::int64_t place = place_of_percentile(sample_count_, percent) - sorted_count_;
      if (0 <= place && place < count) value = pairs[2 * place];
    };
    note_percentile(50, profile_.median);
    note_percentile(99, profile_.percentile_99);
    sorted_count_ += count;
    profile_.distinct_count += count_of(new_values);
    add_each_as_item(index_to_metric_, new_values);
    index_to_sample_.add_elements(samples_);
    percentile_merged_.add_elements(samples_);
  }

  [[nodiscard]] MetricProfile finalize() {
    require_size("measured samples", listed_count_, sample_count_);
    require_size("sorted samples", sorted_count_, sample_count_);
    index_to_sample_.add_length(latest_value_count_);
    sample_to_metric_.finalize();
    index_to_metric_.finalize();
    index_to_sample_.finalize();
    write_percentiles();
    return profile_;
  }

 private:
  // How many lists to join depends on their number, which only the finished dataset can tell.
  void write_percentiles() {
    const IndexedDataset lists(*staged_.workspace().files,
                               staged_.draft_path(stem_ + "_index_to_sample"));
    const std::int64_t lists_per_item = std::max<std::int64_t>(1, lists.item_count() / 100);
    std::int64_t list_count = 0;
    std::int64_t length = 0;
    lists.scan_lengths([&](std::span<const std::int64_t> lengths) {
      for (const std::int64_t next : lengths) {
        length += next;
        if (++list_count % lists_per_item != 0 && list_count != lists.item_count()) continue;
        percentile_merged_.add_length(length);
        length = 0;
      }
    });
    percentile_merged_.finalize();
  }

  StagedFiles& staged_;
  MetricProfile profile_;
  std::int64_t sample_count_;
  std::string stem_;
  IndexedDatasetBuilder sample_to_metric_;
  IndexedDatasetBuilder index_to_metric_;
  IndexedDatasetBuilder index_to_sample_;
  IndexedDatasetBuilder percentile_merged_;
  std::vector<std::int64_t> samples_;
  std::int64_t listed_count_ = 0;
  std::int64_t sorted_count_ = 0;
  std::int64_t latest_value_ = 0;
  std::int64_t latest_value_count_ = 0;
};

// `staged` is null except on rank 0.
std::optional<MetricProfile> write_metric(const Job& job, Exchange& ranks, Range samples,
                                          std::int64_t sample_count, const MetricValues& own,
                                          StagedFiles* staged) {
  MetricProfile bounds{.metric = own.metric, .least = own.least, .most = own.most};
  for (const std::vector<std::int64_t>& theirs : ranks.gather("bounds", {own.least, own.most})) {
    bounds.least = std::min(bounds.least, theirs[0]);
    bounds.most = std::max(bounds.most, theirs[1]);
  }
  std::optional<PerSampleFiles> files;
  if (staged != nullptr) files.emplace(*staged, bounds, sample_count);

  Spool::Reader values = own.values.read();
  ranks.send_in_order(
      "write by sample", samples.size(), 1, [&](std::int64_t count) { return values.get(count); },
      [&](std::span<const std::int64_t> batch) { files->add_by_sample(batch); });

  if (job.on_progress) job.on_progress("sorting", sample_count);
  RecordSorter sorted(job.workspace);
  ranks.sample_sort(own.values, samples, sorted);
  std::int64_t written = 0;
  ranks.send_in_order(
      "write by value", sorted.size(), 2,
      [&](std::int64_t count) { return ranks.take_sorted(sorted, count); },
      [&](std::span<const std::int64_t> batch) {
        files->add_by_value(batch);
        written += count_of(batch) / 2;
        if (job.on_progress) job.on_progress("writing", written);
      });
  return files ? std::optional(files->finalize()) : std::nullopt;
}

}  // namespace

void write_frequencies(StagedFiles& staged, const std::string& stem,
                       const std::vector<FeatureProfile>& features, std::int64_t num_embeddings) {
  write_frequency_field(staged, stem + "_metric_value", features, num_embeddings, &IdCount::count);
  write_frequency_field(staged, stem + "_ids", features, num_embeddings, &IdCount::id);
}

std::vector<FeatureProfile> profiles_of(const Job& job, const std::vector<FeatureTally>& tallies) {
  std::vector<FeatureProfile> features;
  for (const std::string& name : job.samples->feature_names()) {
    const FeatureTally& tally = tallies.at(features.size());
    features.push_back({name, tally.id_count, tally.longest_bag});
    if (job.wants(Metric::IdFrequency)) features.back().frequencies = tally.frequencies.by_id();
  }
  return features;
}

std::optional<Profile> write_results(const Job& job, Exchange& ranks, Range samples,
                                     std::int64_t sample_count, const Measurements& own) {
  require_samples(sample_count);
  std::optional<StagedFiles> staged;
  if (ranks.is_first()) staged.emplace(job.workspace);
  Profile profile{.sample_count = sample_count, .note = own.note};
  for (const MetricValues& metric : own.metrics) {
    const auto written =
        write_metric(job, ranks, samples, sample_count, metric, staged ? &*staged : nullptr);
    if (written) profile.metrics.push_back(*written);
  }
  if (!staged) return std::nullopt;
  profile.features = profiles_of(job, own.tallies);
  if (job.wants(Metric::IdFrequency)) {
    write_frequencies(*staged, stem_of(Metric::IdFrequency), profile.features, job.num_embeddings);
  }
  staged->commit();
  return profile;
}

}  // namespace shardsim::analysis
