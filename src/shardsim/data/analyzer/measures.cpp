#include "shardsim/data/analyzer/measures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "shardsim/core/error.h"
#include "shardsim/data/text.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

std::int64_t counted_id(const Job& job, std::int64_t id) {
  return job.num_embeddings == 0 ? id : row_of_id(id, job.num_embeddings);
}

// Each id is rounded on its own, so that the order of a bag cannot change the sum.
std::int64_t rarity_of(const Job& job, const Bags& bags, const std::vector<FeatureTally>& whole) {
  std::int64_t rarity = 0;
  for (std::size_t feature = 0; feature < bags.size(); ++feature) {
    const FeatureTally& tally = whole[feature];
    for (const std::int64_t id : bags[feature]) {
      const auto count = static_cast<double>(tally.frequencies.at(counted_id(job, id)));
      rarity += std::llround(100 * std::log2(static_cast<double>(tally.id_count) / count));
    }
  }
  return rarity;
}

std::int64_t length_of(const Bags& bags) {
  std::int64_t length = 0;
  for (const std::vector<std::int64_t>& bag : bags) length += count_of(bag);
  return length;
}

void visit_with_progress(const Job& job, const char* phase, Range samples,
                         const std::function<void(const Bags&)>& visitor) {
  std::int64_t reached = samples.begin;
  job.samples->visit(samples, [&](const Bags& bags) {
    visitor(bags);
    if (++reached % 1024 == 0 && job.on_progress) job.on_progress(phase, reached);
  });
}

}  // namespace

std::string name_of_metric(Metric metric) {
  return std::string(kMetricNames[static_cast<std::size_t>(metric)]);
}

Metric metric_named(std::string_view name) {
  const auto* const found = std::ranges::find(kMetricNames, name);
  if (found != kMetricNames.end()) return static_cast<Metric>(found - kMetricNames.begin());
  throw InputError("unknown metric " + excerpt(name), "Choose seqlen, id_rarity or id_frequency.");
}

Range split_evenly(std::int64_t sample_count, Worker worker) {
  return {share_of(sample_count, worker.id, worker.count),
          share_of(sample_count, worker.id + 1, worker.count)};
}

bool Job::wants(Metric metric) const { return std::ranges::find(metrics, metric) != metrics.end(); }

std::vector<IdCount> FeatureTally::sorted_frequencies() const {
  std::vector<IdCount> sorted;
  sorted.reserve(frequencies.size());
  for (const auto& [id, count] : frequencies) sorted.push_back({id, count});
  std::ranges::sort(sorted, {}, &IdCount::id);
  return sorted;
}

void MetricValues::add(std::int64_t value) {
  values.put(value);
  least = std::min(least, value);
  most = std::max(most, value);
}

Job checked_job(const Job& job, const std::string& role) {
  SHARDSIM_ASSERT(job.samples != nullptr && job.workspace.batch_size > 0);
  if (job.workspace.directory.empty()) throw InputError("no folder was named", "Name one.");
  if (job.metrics.empty()) throw InputError("no metric was chosen", "Choose at least one.");
  if (job.samples->size() == 0) throw InputError("there are no samples", "Give data with rows.");
  if (job.num_embeddings < 0 || job.num_embeddings > std::numeric_limits<std::int32_t>::max()) {
    throw InputError(fmt::format("an item cannot list {} rows", job.num_embeddings),
                     "Leave num_embeddings out, to list only the ids that occur.");
  }
  Job own = job;
  own.workspace.owner += "." + role;
  return own;
}

Range take_share(const Job& job, Worker worker) {
  if (worker.id < 0 || worker.id >= worker.count) {
    throw InputError(fmt::format("there is no worker {} among {}", worker.id, worker.count),
                     "Workers are numbered from 0.");
  }
  const Range share = job.split(job.samples->size(), worker);
  if (job.on_share) job.on_share(share);
  if (share.begin < 0 || share.end < share.begin || share.end > job.samples->size()) {
    throw ShapeError(fmt::format("worker {} was given samples [{}, {}) of {}", worker.id,
                                 share.begin, share.end, job.samples->size()));
  }
  return share;
}

std::vector<FeatureTally> tally_features(const Job& job, Range samples) {
  const bool counts_ids = job.wants(Metric::IdFrequency) || job.wants(Metric::IdRarity);
  std::vector<FeatureTally> tallies(job.samples->feature_names().size());
  visit_with_progress(job, "counting ids", samples, [&](const Bags& bags) {
    for (std::size_t feature = 0; feature < tallies.size(); ++feature) {
      FeatureTally& tally = tallies[feature];
      tally.id_count += count_of(bags.at(feature));
      tally.longest_bag = std::max(tally.longest_bag, count_of(bags[feature]));
      if (!counts_ids) continue;
      for (const std::int64_t id : bags[feature]) ++tally.frequencies[counted_id(job, id)];
    }
  });
  return tallies;
}

std::vector<MetricValues> per_sample_metrics(const Job& job) {
  std::vector<MetricValues> metrics;
  for (const Metric metric : {Metric::Seqlen, Metric::IdRarity}) {
    if (job.wants(metric)) metrics.push_back({metric, Spool(job.workspace)});
  }
  return metrics;
}

std::vector<MetricValues> measure_samples(const Job& job, Range samples,
                                          const std::vector<FeatureTally>& whole) {
  std::vector<MetricValues> metrics = per_sample_metrics(job);
  if (metrics.empty()) return metrics;
  visit_with_progress(job, "measuring", samples, [&](const Bags& bags) {
    for (MetricValues& each : metrics) {
      each.add(each.metric == Metric::Seqlen ? length_of(bags) : rarity_of(job, bags, whole));
    }
  });
  return metrics;
}

}  // namespace shardsim::analysis
