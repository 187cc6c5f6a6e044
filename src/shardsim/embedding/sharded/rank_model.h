#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/config.h"
#include "shardsim/core/lookup.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

/// The model as one rank sees it: what every phase reads and none changes.
struct RankModel {
  std::shared_ptr<const EmbeddingsConfig> config;
  ShardingPlan plan;
  std::vector<Lookup> lookups;
  std::shared_ptr<const std::vector<std::string>> table_names;
  Parts parts;
  Rank world_rank = 0;
  std::vector<Rank> sharding_group;  ///< World ranks.
  Rank group_rank = 0;

  [[nodiscard]] bool is_data_parallel(std::int32_t table) const {
    return plan.tables[table].sharding_type == ShardingType::DataParallel;
  }
  /// The number by which this rank goes in the table's plan.
  [[nodiscard]] Rank rank_in(std::int32_t table) const {
    return is_data_parallel(table) ? world_rank : group_rank;
  }
  [[nodiscard]] CollectiveName collective(const char* label, const StepInfo& step) const {
    return {label, step.step, table_names};
  }
};

}  // namespace shardsim
