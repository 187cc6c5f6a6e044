#include "shardsim/checks/judge/activity.h"

#include <fmt/core.h>

#include <algorithm>

namespace shardsim::sim::checks {
namespace {

constexpr std::size_t kSampledIds = 2048;
/// Fewer ids than this say nothing about a collision table.
constexpr std::int64_t kLeastIdsForMisses = 32;
/// A full table with half as many slots as there are live ids misses about half of them, and is
/// doing its job.
constexpr double kExcessiveMissRate = 0.75;

double ratio_of(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

/// A float holds every integer up to 2^24, and so does each wider type.
bool has_wide_id(const RankInputs& batch) {
  return std::ranges::any_of(batch.features.values, [](std::int64_t id) {
    return static_cast<std::uint64_t>(id) > (std::uint64_t{1} << 24U);
  });
}

std::string replacements_of(const TableActivity& totals) {
  if (totals.replaced_ids == 0) return {};
  return fmt::format("{} ids were outside the table, and went to row 0 instead",
                     totals.replaced_ids);
}

Rank first_holder(const ModelUnderTest& tested, std::int32_t table, std::int64_t row_shard) {
  for (const std::vector<Holding>& holdings : tested.holdings) {
    for (const Holding& holding : holdings) {
      if (holding.table == table && holding.shard == row_shard) return holding.rank;
    }
  }
  return 0;
}

}  // namespace

void ActivityLog::add(const ModelledStep& step) {
  if (!results_.has_seen_event(Check::LosslessIntegers) &&
      std::ranges::any_of(step.inputs->ranks, has_wide_id)) {
    results_.note_event(Check::LosslessIntegers);
  }
  for (std::int32_t table = 0; table < tested_.table_count(); ++table) {
    const oracle::TableStep& done = step.tables[table];
    TableLog& log = tables_[table];
    log.sample_counts.resize(tested_.models[table].row_shard_count());
    std::int64_t id_count = 0;
    for (const auto& ranks : done.features) {
      for (const oracle::RoutedFeature& routed : ranks) {
        id_count += count_of(routed.sent);
        log.totals.replaced_ids += routed.replaced_count;
        log.totals.truncated_bags += routed.truncated_count;
        for (const oracle::SentId& sent : routed.sent) {
          if (log.sample_counts.size() == 1 || log.sample.size() == kSampledIds) break;
          if (log.sample.insert(sent.id).second) ++log.sample_counts[sent.row_shard];
        }
      }
    }
    log.totals.ids += id_count;
    RemapCounts remapped;
    for (const RemapCounts& shard : done.counts) remapped += shard;
    log.totals.hits += remapped.hits;
    log.totals.misses += remapped.misses;
    log.totals.evictions += remapped.evictions;
    log.totals.trained_evictions += done.trained_evictions;
    // A row that was never trained looks the same whether or not it is reset.
    if (done.trained_evictions > 0) results_.note_event(Check::EvictionReset);
    if (!done.admitting) continue;
    ++log.admitting_steps;
    log.admissible_ids += id_count;
    log.admissible_misses += remapped.misses;
  }
}

void ActivityLog::add_to(std::vector<TableSummary>& tables) const {
  for (std::int32_t table = 0; table < count_of(tables); ++table) {
    TableActivity& sum = tables[table].activity;
    for (const auto count :
         {&TableActivity::ids, &TableActivity::replaced_ids, &TableActivity::hits,
          &TableActivity::misses, &TableActivity::evictions, &TableActivity::trained_evictions,
          &TableActivity::truncated_bags}) {
      sum.*count += tables_[table].totals.*count;
    }
    sum.changed_weights += results_.changed_weights(table);
    // There are no models unless the layouts were judged here, and were right.
    if (tested_.models.empty()) continue;
    sum.clamped_gradients += tested_.models[table].clamped_gradient_count;
    sum.limited_norms += tested_.models[table].limited_norm_count;
  }
}

bool ActivityLog::has_seen_ids() const {
  return std::ranges::any_of(tables_, [](const TableLog& log) { return log.totals.ids > 0; });
}

std::string ActivityLog::skew_of(std::int32_t table) const {
  const TableLog& log = tables_[table];
  if (log.sample.empty()) return {};
  const TableConfig& config = tested_.config.tables[table];
  const auto busiest = std::ranges::max_element(log.sample_counts);
  const std::int64_t row_shard = busiest - log.sample_counts.begin();
  const double share = ratio_of(*busiest, count_of(log.sample));
  const double fair = ratio_of(tested_.models[table].geometry().row_shards[row_shard].size(),
                               config.num_embeddings);
  // By Hoeffding's inequality, fair routing gives such an excess with a chance below e^-8.
  const double excess = share - fair;
  const bool significant = static_cast<double>(log.sample.size()) * excess * excess >= 4;
  if (!significant || excess < (1 - fair) / 2) return {};
  const bool by_range = config.managed_collision && config.managed_collision->input_hash_size > 0;
  return fmt::format("rank {} gets {:.0f}% of the distinct ids, but holds {:.0f}% of the rows; {}",
                     first_holder(tested_, table, row_shard), 100 * share, 100 * fair,
                     by_range ? "the ids fill only part of input_hash_size, so lower or remove it"
                              : "hash the ids, or choose another sharding_type");
}

std::string ActivityLog::misses_of(std::int32_t table) const {
  const TableLog& log = tables_[table];
  const auto& collision = tested_.config.tables[table].managed_collision;
  if (!collision || log.totals.ids < kLeastIdsForMisses) return {};
  const std::int64_t training_steps = tested_.models[table].training_steps();
  if (log.admitting_steps == 0 && log.totals.hits == 0 && training_steps > 0 &&
      training_steps < collision->eviction_interval) {
    return fmt::format(
        "every id missed the collision table, because nothing is admitted before training step {} "
        "(eviction_interval) and the run has {}",
        collision->eviction_interval, training_steps);
  }
  if (log.admissible_ids < kLeastIdsForMisses) return {};
  const double miss_rate = ratio_of(log.admissible_misses, log.admissible_ids);
  if (miss_rate <= kExcessiveMissRate) return {};
  return fmt::format(
      "{:.0f}% of the ids missed the collision table even in steps that could admit them; give it "
      "more slots, or admit more freely",
      100 * miss_rate);
}

std::vector<Warning> ActivityLog::warnings() const {
  std::vector<Warning> warnings;
  for (std::int32_t table = 0; table < tested_.table_count(); ++table) {
    const TableConfig& config = tested_.config.tables[table];
    const auto warn = [&](const char* kind, const std::string& message) {
      if (message.empty()) return;
      warnings.push_back({kind, fmt::format("table {:?}: {}", config.name, message), config.name});
    };
    warn("skewed-routing", skew_of(table));
    warn("collision-misses", misses_of(table));
    warn("replaced-ids", replacements_of(tables_[table].totals));
  }
  return warnings;
}

}  // namespace shardsim::sim::checks
