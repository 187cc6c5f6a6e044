#include "shardsim/data/analyzer/plan_advice.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/core/traits.h"
#include "shardsim/plan/estimate.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/table_cut.h"

namespace shardsim::analysis {
namespace {

/// The model is too rough for a smaller gain to be worth a hand-made plan.
constexpr double kLeastGain = 0.02;

/// How a table's lookups fall on its rows.
class RowTraffic {
 public:
  RowTraffic() = default;
  RowTraffic(const std::vector<const FeatureProfile*>& features, std::int64_t row_count)
      : row_count_(row_count) {
    for (const FeatureProfile* feature : features) {
      for (const IdCount& entry : feature->frequencies) {
        running_.push_back({row_of_id(entry.id, row_count), entry.count});
      }
    }
    std::ranges::sort(running_, {}, &IdCount::id);
    for (std::size_t i = 1; i < running_.size(); ++i) running_[i].count += running_[i - 1].count;
  }

  [[nodiscard]] bool is_known() const { return !running_.empty(); }

  [[nodiscard]] double share_in(Range rows) const {
    return static_cast<double>(lookups_before(rows.end) - lookups_before(rows.begin)) /
           static_cast<double>(running_.back().count);
  }

  /// Each shard ends with the row at which the traffic reaches its part.
  [[nodiscard]] std::vector<std::int64_t> balanced_sizes(std::int32_t shard_count) const {
    std::vector<std::int64_t> sizes;
    std::int64_t begin = 0;
    for (std::int32_t shard = 1; shard < shard_count; ++shard) {
      const std::int64_t part = share_of(running_.back().count, shard, shard_count);
      const std::int64_t end =
          std::ranges::lower_bound(running_, part, {}, &IdCount::count)->id + 1;
      sizes.push_back(end - std::exchange(begin, end));
    }
    sizes.push_back(row_count_ - begin);
    return sizes;
  }

 private:
  [[nodiscard]] std::int64_t lookups_before(std::int64_t row) const {
    const auto next = std::ranges::lower_bound(running_, row, {}, &IdCount::id);
    return next == running_.begin() ? 0 : std::prev(next)->count;
  }

  std::int64_t row_count_ = 0;
  std::vector<IdCount> running_;  ///< By ascending row: the lookups up to and including it.
};

/// Empty unless all of the table's features were measured.
std::vector<const FeatureProfile*> measured_features(const TableConfig& table,
                                                     const Profile& profile) {
  std::vector<const FeatureProfile*> features;
  for (const std::string& name :
       table.feature_names.empty() ? std::vector{table.name} : table.feature_names) {
    auto found = std::ranges::find(profile.features, name, &FeatureProfile::name);
    if (found == profile.features.end()) {
      found = std::ranges::find(profile.features, fold_name(name),
                                [](const FeatureProfile& each) { return fold_name(each.name); });
    }
    if (found == profile.features.end()) return {};
    features.push_back(&*found);
  }
  return features;
}

// Each shard is estimated as a table of its own, with the bag length that would send it as many
// evenly spread ids as it really gets.
MeasuredPlan rate_plan(ShardingPlan plan, const EmbeddingsConfig& config,
                       const std::vector<RowTraffic>& traffic) {
  EmbeddingsConfig shard_config = config;
  shard_config.tables.clear();
  ShardingPlan shard_plan{plan.world, plan.group};
  std::vector<double> busiest_shares(plan.tables.size());
  for (std::size_t index = 0; index < plan.tables.size(); ++index) {
    TablePlan alone = plan.tables[index];
    for (const Shard& shard : plan.tables[index].shards) {
      alone.shards = {shard};
      shard_plan.tables.push_back(alone);
      TableConfig& table = shard_config.tables.emplace_back(config.tables[index]);
      if (!traffic[index].is_known() || shard.rows.size() == 0) continue;
      const double share = traffic[index].share_in(shard.rows);
      table.pooling_factor *= share * static_cast<double>(table.num_embeddings) /
                              static_cast<double>(shard.rows.size());
      busiest_shares[index] = std::max(busiest_shares[index], share);
    }
  }
  return {std::move(plan), estimate_plan(shard_config, shard_plan).step_milliseconds(),
          std::move(busiest_shares)};
}

std::vector<TableConfig> answers_to_skew(const TableConfig& table, const TablePlan& plan,
                                         const RowTraffic& traffic) {
  const bool has_own_rows = !table.row_sizes.empty() || !table.row_capacities.empty();
  if (!traffic.is_known() || plan.row_shard_count == 1 || has_own_rows) return {};
  TableConfig balanced = table;
  balanced.row_sizes = traffic.balanced_sizes(plan.row_shard_count);
  if (table.sharding_type) return {balanced};
  balanced.sharding_types = {plan.sharding_type};

  TableConfig whole_rows = table;
  if (whole_rows.sharding_types.empty()) {
    for (std::size_t type = 0; type < names_of<ShardingType>().size(); ++type) {
      whole_rows.sharding_types.push_back(static_cast<ShardingType>(type));
    }
  }
  std::erase_if(whole_rows.sharding_types, splits_rows);
  if (whole_rows.sharding_types.empty()) return {balanced};
  return {whole_rows, balanced};
}

void adopt_if_quicker(PlanAdvice& advice, std::size_t index, TableConfig table,
                      const std::vector<RowTraffic>& traffic) {
  EmbeddingsConfig config = advice.config;
  config.tables[index] = std::move(table);
  try {
    MeasuredPlan tried = rate_plan(make_plan(config, advice.after.plan.world), config, traffic);
    if (tried.step_milliseconds > (1 - kLeastGain) * advice.after.step_milliseconds) return;
    advice.config = std::move(config);
    advice.after = std::move(tried);
  } catch (const ConfigError&) {
    return;  // It does not fit in memory, or the table's other keys rule it out.
  }
}

}  // namespace

PlanAdvice advise_plan(const EmbeddingsConfig& config, World world, const Profile& profile) {
  ShardingPlan unmeasured = make_plan(config, world);
  PlanAdvice advice{.config = config};
  std::vector<RowTraffic> traffic(config.tables.size());
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    TableConfig& table = advice.config.tables[index];
    const std::vector<const FeatureProfile*> features = measured_features(table, profile);
    if (features.empty()) continue;
    advice.measured_tables.push_back(index);
    double ids = 0;
    for (const FeatureProfile* feature : features) ids += static_cast<double>(feature->id_count);
    table.pooling_factor = ids / static_cast<double>(profile.sample_count * count_of(features));
    if (!table.managed_collision) traffic[index] = {features, table.num_embeddings};
  }
  advice.before = rate_plan(std::move(unmeasured), advice.config, traffic);
  advice.after = rate_plan(make_plan(advice.config, world), advice.config, traffic);
  for (const std::size_t index : advice.measured_tables) {
    for (TableConfig& table : answers_to_skew(advice.config.tables[index],
                                              advice.after.plan.tables[index], traffic[index])) {
      adopt_if_quicker(advice, index, std::move(table), traffic);
    }
  }
  return advice;
}

}  // namespace shardsim::analysis
