#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

/// What some shards need for one training step, by the planner's model and the config's Topology.
/// These are estimates, not measurements. Byte counts saturate at 2^63 − 1.
struct Load {
  std::int64_t device_bytes = 0;  ///< Weights, optimizer and collision state, inputs and outputs.
  std::int64_t host_bytes = 0;    ///< The tables of the UVM kernels.
  double milliseconds = 0;        ///< Forward and backward, with their collectives.
  std::int64_t input_bytes = 0;   ///< Ids and weights received.
  std::int64_t output_bytes = 0;  ///< Vectors produced.
  std::int64_t shard_count = 0;

  Load& operator+=(const Load& other) {
    device_bytes = saturating_add(device_bytes, other.device_bytes);
    host_bytes = saturating_add(host_bytes, other.host_bytes);
    milliseconds += other.milliseconds;
    input_bytes = saturating_add(input_bytes, other.input_bytes);
    output_bytes = saturating_add(output_bytes, other.output_bytes);
    shard_count += other.shard_count;
    return *this;
  }
};

struct TableEstimate {
  ShardingType sharding_type = ShardingType::RowWise;
  ComputeKernel compute_kernel = ComputeKernel::Fused;
  Load load;  ///< Summed over the world, so the tables add up to what the ranks do.
};

struct PlanEstimate {
  std::vector<Load> ranks;            ///< One for each rank of the world.
  std::vector<TableEstimate> tables;  ///< In the config's order.

  /// The time of the busiest rank, which is what the planner minimises.
  [[nodiscard]] double step_milliseconds() const;
};

/// Requires a plan that make_plan made from `config`.
[[nodiscard]] PlanEstimate estimate_plan(const EmbeddingsConfig& config, const ShardingPlan& plan);

/// What a shard of one table costs its rank in a step. Times are bytes moved over bandwidth, with
/// ids spread evenly over the rows. The fused and dense kernels are rated alike, so that swapping
/// them never changes a plan. docs/sharding.md lists the terms.
class CostModel {
 public:
  CostModel(const EmbeddingsConfig& config, const TableConfig& table, World world, World group);

  [[nodiscard]] Load shard_load(ShardingType type, std::int64_t row_shard_count,
                                std::int64_t row_count, std::int64_t width) const;

 private:
  [[nodiscard]] double lookup_bandwidth() const;
  [[nodiscard]] double all_to_all_milliseconds(double bytes) const;
  [[nodiscard]] double all_reduce_milliseconds(double bytes) const;

  const EmbeddingsConfig& config_;
  const TableConfig& table_;
  World world_;
  World group_;
};

}  // namespace shardsim
