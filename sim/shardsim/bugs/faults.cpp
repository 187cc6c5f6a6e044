#include "shardsim/bugs/faults.h"

#include <utility>

#include "shardsim/plan/planner.h"

namespace shardsim::sim::faults {

ShardingPlan plan_of(const RankParts& parts) {
  if (parts.sharding.plan) return *parts.sharding.plan;
  return make_plan(parts.config, {parts.world->size(), parts.sharding.local_world_size},
                   *parts.sharding.parts.split_rule);
}

void after_building(RankParts& parts, std::function<void(Stream&, ShardedEmbeddings&)> hook) {
  parts.make_pipeline = [hook = std::move(hook), make = parts.make_pipeline](
                            const PipelineOptions& options, Device& device, Stream& main,
                            Communicator& world, ShardedEmbeddings& embeddings, DenseModel& model) {
    hook(main, embeddings);
    return make(options, device, main, world, embeddings, model);
  };
}

bool is_variable(const KeyedJaggedTensor& batch) { return !batch.inverse_indices().empty(); }

}  // namespace shardsim::sim::faults
