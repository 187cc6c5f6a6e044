#pragma once

#include <cstdint>

#include "shardsim/core/config.h"
#include "shardsim/plan/estimate.h"

namespace shardsim::planning {

/// What a shard of one table costs its rank in a step. Times are bytes moved over bandwidth, with
/// ids spread evenly over the rows. The fused and dense kernels are rated alike, so that swapping
/// them never changes a plan. docs/planner.md lists the terms.
class CostModel {
 public:
  CostModel(const EmbeddingsConfig& config, const TableConfig& table, World world, World group);

  [[nodiscard]] Load shard_load(ShardingType type, std::int64_t row_shard_count,
                                std::int64_t row_count, std::int64_t width) const;

 private:
  [[nodiscard]] double state_bytes_per_row(double width) const;
  [[nodiscard]] double lookup_bandwidth() const;
  [[nodiscard]] double all_to_all_milliseconds(double bytes) const;
  [[nodiscard]] double all_reduce_milliseconds(double bytes) const;

  const EmbeddingsConfig& config_;
  const TableConfig& table_;
  World world_;
  World group_;
};

}  // namespace shardsim::planning
