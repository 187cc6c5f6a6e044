#pragma once

#include <cstddef>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/data/analyzer/analysis.h"
#include "shardsim/plan/plan.h"

namespace shardsim::analysis {

/// A plan, rated by the planner's model but with the bag lengths and the ids that were measured.
struct MeasuredPlan {
  ShardingPlan plan;
  double step_milliseconds = 0;
  /// By table: the share of its ids that its busiest row shard gets; 0 where that is not known.
  std::vector<double> busiest_shares;
};

struct PlanAdvice {
  /// The given one with each measured table's `pooling_factor` and, where skew makes that quicker,
  /// its `row_sizes` or `sharding_types`.
  EmbeddingsConfig config;
  std::vector<std::size_t> measured_tables;  ///< Those of which every feature was measured.
  MeasuredPlan before;
  MeasuredPlan after;
};

/// The planner takes ids to be spread evenly over the rows. For each table that it cuts by rows,
/// this also tries shards of equal traffic, and not cutting by rows, and keeps what is quickest.
/// Skew needs Metric::IdFrequency. An id's row is the id modulo `num_embeddings`, so tables under
/// managed collision get only their bag length. Throws ConfigError if no plan fits.
[[nodiscard]] PlanAdvice advise_plan(const EmbeddingsConfig& config, World world,
                                     const Profile& profile);

}  // namespace shardsim::analysis
