#include "tools/torchrec/torchrec_job.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "shardsim/core/lookup.h"
#include "shardsim/plan/constraints.h"
#include "shardsim/plan/table_cut.h"

namespace shardsim::sim::targets {
namespace {

/// What the sharders' `sharding_types` give for CUDA, which includes all that they give for the
/// CPU, less what the planner holds back until a constraint names it.
bool planner_offers(const TableConfig& table, ShardingType type) {
  const auto& collision = table.managed_collision;
  if (collision && collision->kind != CollisionKind::Hash) return type == ShardingType::RowWise;
  if (table.pooling == Pooling::None) return !shards_by_hosts(type);
  if (!table.sharding_types.empty()) return true;
  return table.feature_processor ? !splits_rows(type) : type != ShardingType::GridShard;
}

TablePlan plan_under(const TableConfig& table, ShardingType type, const ShardingPlan& whole) {
  const SplitRule rule;
  const planning::TableCut cut =
      planning::cut_table(table, type, planning::min_partition_of(table), whole.group, rule);
  std::vector<Rank> ranks = cut.ranks;
  if (ranks.empty()) {
    const std::int64_t room =
        traits_of(type).columns == Spread::OverGroup ? whole.group.size : whole.group.local_size;
    ranks.resize(splits_rows(type) ? count_of(cut.rows) : std::min(room, count_of(cut.columns)));
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  return planning::place_cut(table, cut, ranks, whole.world, rule);
}

/// Tables of different kinds cannot share a module, whatever `collection` they name.
auto collection_key_of(const Scenario& scenario, const TableConfig& t) {
  return std::tuple(collection_of(scenario, t.name),
                    t.pooling == Pooling::None ? t.embedding_dim : 0,
                    t.weighted || t.feature_processor, t.feature_processor.has_value(),
                    t.managed_collision.has_value());
}

auto kernel_key_of(const TableConfig& t) {
  const OptimizerConfig& o = t.optimizer;
  return std::tuple(t.compute_kernel, t.pooling, t.data_type, o.type, o.learning_rate, o.eps,
                    o.beta1, o.beta2, o.weight_decay, o.weight_decay_mode, o.max_gradient,
                    o.max_norm, o.stochastic_rounding);
}

/// Numbers the distinct keys in the order in which they first come.
template <typename KeyOf>
std::vector<std::size_t> group_tables(const std::vector<TableConfig>& tables, const KeyOf& key_of) {
  std::map<decltype(key_of(tables.front())), std::size_t> numbers;
  std::vector<std::size_t> groups;
  groups.reserve(tables.size());
  for (const TableConfig& table : tables) {
    groups.push_back(numbers.emplace(key_of(table), numbers.size()).first->second);
  }
  return groups;
}

void add_to_collection(const TorchRecJob& job, std::size_t index, TableCollection& collection) {
  bool is_always_late_mean = true;
  for (const TablePlan& plan : job.plans_of(index)) {
    const JobTable t(job, index, plan);
    const auto add_if = [&](bool belongs, std::vector<TypedTable>& list) {
      if (!belongs) return;
      if (list.empty() || list.back().index != index) list.push_back({index});
      list.back().types |= type_set(plan.sharding_type);
    };
    // A grid's mean is left a sum, so the divisor happens to make it right.
    const bool is_spared = t.is(ShardingType::GridShard) && t.is_mean() && !t.has_id_weights();
    add_if(true, collection.tables);
    add_if(t.is_late_mean(), collection.late_means);
    add_if(!t.is_row_wise() && !is_spared, collection.wrongly_divided);
    add_if(t.lacks_rows(), collection.with_empty_shard);
    is_always_late_mean = is_always_late_mean && t.is_late_mean();
    if (!t.is(ShardingType::ColumnWise)) continue;
    for (const Shard& shard : plan.shards) {
      collection.block_widths.emplace(shard.columns.size(), index);
    }
  }
  collection.always_has_late_mean = collection.always_has_late_mean || is_always_late_mean;
  for (const std::string& feature : features_of(job.planned.config.tables[index])) {
    ++collection.reader_counts[feature];
  }
}

}  // namespace

TorchRecJob::TorchRecJob(const Scenario& scenario, TypeChooser who, BatchFacts facts,
                         const TorchRecJob* earlier)
    : planned(scenario), chooser(who), batches(std::move(facts)), saver(earlier) {
  const std::vector<TableConfig>& tables = planned.config.tables;
  collection_indexes =
      group_tables(tables, [&](const TableConfig& t) { return collection_key_of(scenario, t); });
  kernels = group_tables(tables, kernel_key_of);
  for (std::size_t index = 0; index < tables.size(); ++index) {
    if (collection_indexes[index] == collections.size()) collections.emplace_back();
    add_to_collection(*this, index, collections[collection_indexes[index]]);
  }
}

bool TorchRecJob::is_open(std::size_t table) const {
  return chooser == TypeChooser::TorchRec && !planned.config.tables[table].sharding_type;
}

std::vector<TablePlan> TorchRecJob::plans_of(std::size_t table) const {
  if (!is_open(table)) return {planned.plan.tables[table]};
  TableConfig config = planned.config.tables[table];
  // TorchRec's planner knows nothing of preferred_sharding_types.
  config.sharding_types = planned.scenario.embeddings.tables[table].sharding_types;
  const planning::ConfigSection section(config, static_cast<std::int64_t>(table));
  std::vector<ShardingType> types = planning::allowed_types(section, config, planned.plan.group);
  const auto is_offered = [&](ShardingType type) { return planner_offers(config, type); };
  // If the table's keys leave the planner nothing, the rules say what is wrong with the rest.
  if (std::ranges::any_of(types, is_offered)) {
    std::erase_if(types, [&](ShardingType type) { return !is_offered(type); });
  }
  std::vector<TablePlan> plans;
  plans.reserve(types.size());
  for (const ShardingType type : types) plans.push_back(plan_under(config, type, planned.plan));
  return plans;
}

bool JobTable::shares_feature() const {
  return std::ranges::any_of(features_of(config), [&](const std::string& feature) {
    return collection().reader_counts.at(feature) > 1;
  });
}

bool JobTable::has_uneven_buckets() const {
  return has_collision(CollisionKind::Mpzch) && is(ShardingType::RowWise) &&
         config.managed_collision->total_num_buckets % plan.row_shard_count != 0;
}

}  // namespace shardsim::sim::targets
