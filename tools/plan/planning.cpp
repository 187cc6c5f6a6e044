#include "tools/plan/planning.h"

#include "shardsim/plan/planner.h"
#include "shardsim/plan/replication.h"

namespace shardsim::sim {
namespace {

TableSummary summarize_plan(const TableConfig& config, const TablePlan& plan,
                            const std::vector<Rank>& first_group) {
  TableSummary table{.name = config.name,
                     .sharding_type = plan.sharding_type,
                     .global_size = {plan.row_count, plan.column_count}};
  const bool spans_world = plan.sharding_type == ShardingType::DataParallel;
  for (const Shard& shard : plan.shards) {
    table.shards.push_back({.rank = spans_world ? shard.rank : first_group[shard.rank],
                            .offsets = {shard.rows.begin, shard.columns.begin},
                            .sizes = {shard.rows.size(), shard.columns.size()}});
    if (config.managed_collision) table.zch_sizes.push_back(shard.zch_slots.size());
  }
  return table;
}

}  // namespace

PlanReport plan_scenario(const Scenario& scenario) {
  PlanReport report{scenario.path, world_of(scenario), embeddings_of(scenario)};
  const ShardingPlan plan = make_plan(report.config, report.world);
  const std::vector<Rank> group =
      sharding_group_of(report.config.replication, report.world, WorldRank{0});
  for (std::size_t i = 0; i < plan.tables.size(); ++i) {
    report.tables.push_back(summarize_plan(report.config.tables[i], plan.tables[i], group));
  }
  report.estimate = estimate_plan(report.config, plan);
  for (const PoolConfig& pool : scenario.pools) {
    report.pools.push_back({pool, plan_pool(pool, report.world)});
  }
  return report;
}

PlanReport plan_behind(const Verdict& verdict, const Scenario& scenario) {
  if (verdict.target.empty()) return plan_scenario(scenario);
  return {scenario.path, world_of(scenario), scenario.embeddings};
}

}  // namespace shardsim::sim
