#include "shardsim/plan/estimate.h"

#include <algorithm>

#include "shardsim/core/error.h"
#include "shardsim/plan/cost_model.h"
#include "shardsim/plan/replication.h"

namespace shardsim {

double PlanEstimate::step_milliseconds() const {
  double busiest = 0;
  for (const Load& rank : ranks) busiest = std::max(busiest, rank.milliseconds);
  return busiest;
}

PlanEstimate estimate_plan(const EmbeddingsConfig& config, const ShardingPlan& plan) {
  require_size("tables of the plan", count_of(plan.tables), count_of(config.tables));
  std::vector<std::vector<Rank>> players(plan.group.size);
  for (Rank rank = 0; rank < plan.world.size; ++rank) {
    players[rank_in_sharding_group(config.replication, plan.world, rank)].push_back(rank);
  }

  PlanEstimate estimate{.ranks = std::vector<Load>(plan.world.size)};
  for (std::size_t index = 0; index < plan.tables.size(); ++index) {
    const TablePlan& table = plan.tables[index];
    const planning::CostModel model(config, config.tables[index], plan.world, plan.group);
    TableEstimate total{table.sharding_type, config.tables[index].compute_kernel};
    for (const Shard& shard : table.shards) {
      const Load load = model.shard_load(table.sharding_type, table.row_shard_count,
                                         shard.rows.size(), shard.columns.size());
      const auto charge = [&](Rank rank) {
        estimate.ranks.at(rank) += load;
        total.load += load;
      };
      if (table.sharding_type == ShardingType::DataParallel) {
        charge(shard.rank);
      } else {
        std::ranges::for_each(players.at(shard.rank), charge);
      }
    }
    estimate.tables.push_back(total);
  }
  return estimate;
}

}  // namespace shardsim
