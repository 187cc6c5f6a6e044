#include "shardsim/data/analyzer/results.h"

#include <algorithm>

#include "shardsim/data/analyzer/metric_files.h"

namespace shardsim::analysis {
namespace {

// `staged` is null but on rank 0.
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
