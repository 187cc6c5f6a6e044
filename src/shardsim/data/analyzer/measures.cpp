#include "shardsim/data/analyzer/measures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

/// Adds blocks of samples to tallies.
class BlockCounter {
 public:
  /// `indexed_bags` may be null.
  BlockCounter(const Job& job, std::vector<FeatureTally>& tallies, Spool* indexed_bags)
      : job_(job), tallies_(tallies), indexed_bags_(indexed_bags) {}

  /// Returns each sample's number of ids.
  std::span<const std::int64_t> add(std::int64_t size, const std::vector<Column>& columns) {
    require_size("columns of a block", count_of(columns), count_of(tallies_));
    lengths_.assign(size, 0);
    for (std::size_t feature = 0; feature < columns.size(); ++feature) {
      const Column& column = columns[feature];
      const std::int64_t longest = add_lengths(column);
      FeatureTally& tally = tallies_[feature];
      tally.id_count += count_of(column.ids);
      tally.longest_bag = std::max(tally.longest_bag, longest);
      if (!job_.wants(Metric::IdFrequency) && !job_.wants(Metric::IdRarity)) continue;
      tally.frequencies.count(counted_ids(column.ids), indices_);
      if (indexed_bags_ == nullptr) continue;
      // Most columns have one id in every bag, and need no offsets.
      const bool is_scalar = longest == 1 && count_of(column.ids) == size;
      indexed_bags_->append(column.offsets.first(is_scalar ? 0 : size + 1));
      indexed_bags_->append(indices_);
    }
    return lengths_;
  }

 private:
  /// Returns the longest.
  std::int64_t add_lengths(const Column& column) {
    require_size("offsets of a column", count_of(column.offsets), count_of(lengths_) + 1);
    require_size("ids before a column's first bag", column.offsets.front(), 0);
    require_size("ids of a column", count_of(column.ids), column.offsets.back());
    std::int64_t longest = 0;
    for (std::size_t i = 0; i < lengths_.size(); ++i) {
      const std::int64_t length = column.offsets[i + 1] - column.offsets[i];
      lengths_[i] += length;
      longest = std::max(longest, length);
    }
    return longest;
  }

  std::span<const std::int64_t> counted_ids(std::span<const std::int64_t> ids) {
    if (job_.num_embeddings == 0) return ids;
    rows_.resize(ids.size());
    std::ranges::transform(ids, rows_.begin(),
                           [&](std::int64_t id) { return row_of_id(id, job_.num_embeddings); });
    return rows_;
  }

  const Job& job_;
  std::vector<FeatureTally>& tallies_;
  Spool* indexed_bags_;
  std::vector<std::int64_t> lengths_;
  std::vector<std::int64_t> rows_;
  std::vector<std::int64_t> indices_;
};

// Each id is rounded on its own, so that the order of a bag cannot change the sum. None exceeds
// 100 × 63.
std::vector<std::int16_t> rarities_of(const FeatureTally& tally) {
  std::vector<std::int16_t> rarities;
  rarities.reserve(tally.frequencies.size());
  for (const IdCount& entry : tally.frequencies.by_index()) {
    const double ratio = static_cast<double>(tally.id_count) / static_cast<double>(entry.count);
    rarities.push_back(static_cast<std::int16_t>(std::llround(100 * std::log2(ratio))));
  }
  return rarities;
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

void MetricValues::add(std::span<const std::int64_t> more) {
  values.append(more);
  for (const std::int64_t value : more) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
}

Measurements::Measurements(const Job& job)
    : tallies(job.samples->feature_names().size()), indexed_bags(job.workspace) {
  for (const Metric metric : {Metric::Seqlen, Metric::IdRarity}) {
    if (job.wants(metric)) metrics.push_back({metric, Spool(job.workspace)});
  }
}

void require_samples(std::int64_t sample_count) {
  if (sample_count == 0) throw InputError("there are no samples", "Give data with rows.");
}

Job checked_job(const Job& job, const std::string& role) {
  SHARDSIM_ASSERT(job.samples != nullptr && job.workspace.batch_size > 0);
  if (job.workspace.directory.empty()) throw InputError("no folder was named", "Name one.");
  if (job.metrics.empty()) throw InputError("no metric was chosen", "Choose at least one.");
  require_samples(job.samples->size());
  if (job.samples->feature_names().empty()) throw InputError("there are no features", "Give one.");
  if (job.num_embeddings < 0 || job.num_embeddings > std::numeric_limits<std::int32_t>::max()) {
    throw InputError(fmt::format("an item cannot list {} rows", job.num_embeddings),
                     "Leave num_embeddings out, to list only the ids that occur.");
  }
  Job own = job;
  own.workspace.owner += "." + role;
  return own;
}

const char* unit_of(const Job& job) {
  return job.samples->is_split_by_file() ? "files" : "samples";
}

std::string listed_features(const Job& job) {
  std::string features;
  for (const std::string& name : job.samples->feature_names()) {
    features += fmt::format("{}{:?}", features.empty() ? "" : ",", name);
  }
  return features;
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

Measurements measure_share(const Job& job, Range share) {
  Measurements own(job);
  BlockCounter counter(job, own.tallies, job.wants(Metric::IdRarity) ? &own.indexed_bags : nullptr);
  own.note = job.samples->visit_blocks(share, [&](std::int64_t size, const auto& columns) {
    const std::span<const std::int64_t> lengths = counter.add(size, columns);
    if (job.wants(Metric::Seqlen)) own.metrics.front().add(lengths);
    own.sample_count += size;
    if (job.on_progress) job.on_progress("reading", own.sample_count);
  });
  if (!job.samples->is_split_by_file()) {
    require_size("samples read of a share", own.sample_count, share.size());
  }
  if (job.on_share_read) job.on_share_read(own.sample_count, own.note);
  return own;
}

void tally_share(const Job& job, Range share, std::vector<FeatureTally>& tallies) {
  if (share.size() == 0) return;
  BlockCounter counter(job, tallies, nullptr);
  std::int64_t reached = 0;
  job.samples->visit_blocks(share, [&](std::int64_t size, const auto& columns) {
    counter.add(size, columns);
    reached += size;
    if (job.on_progress) job.on_progress("counting ids", reached);
  });
}

void measure_rarity(const Job& job, const std::vector<FeatureTally>& whole, Measurements& own) {
  std::vector<std::vector<std::int16_t>> by_feature(whole.size());
  std::ranges::transform(whole, by_feature.begin(), rarities_of);
  std::vector<std::int64_t> sums;
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> running;
  std::int64_t reached = 0;
  for (Spool::Reader bags = own.indexed_bags.read(); !bags.at_end(); sums.clear()) {
    for (const std::vector<std::int16_t>& rarities : by_feature) {
      const std::span<const std::int64_t> stored_offsets = bags.next_block();
      offsets.assign(stored_offsets.begin(), stored_offsets.end());
      const std::span<const std::int64_t> ids = bags.next_block();
      sums.resize(offsets.empty() ? ids.size() : offsets.size() - 1);
      if (offsets.empty()) {
        for (std::size_t i = 0; i < ids.size(); ++i) sums[i] += rarities[ids[i]];
        continue;
      }
      // Differences of a running sum, because a loop for each bag would mispredict its end.
      running.resize(ids.size() + 1);
      std::int64_t sum = 0;
      for (std::size_t i = 0; i < ids.size(); ++i) running[i + 1] = sum += rarities[ids[i]];
      for (std::size_t i = 0; i < sums.size(); ++i) {
        sums[i] += running[offsets[i + 1]] - running[offsets[i]];
      }
    }
    own.metrics.back().add(sums);
    reached += count_of(sums);
    if (job.on_progress) job.on_progress("measuring", reached);
  }
  own.indexed_bags = Spool(job.workspace);
}

}  // namespace shardsim::analysis
