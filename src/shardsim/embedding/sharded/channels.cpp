#include "shardsim/embedding/sharded/channels.h"

#include <algorithm>

#include "shardsim/plan/replication.h"

namespace shardsim {

Channels open_channels(Communicator& world, const RankModel& model,
                       const std::vector<TableGroup>& groups) {
  Channels channels;
  channels.group_input = world.subgroup(model.sharding_group, "input");
  channels.group_output = world.subgroup(model.sharding_group, "output");
  channels.world_input = duplicate(world, "data-parallel input");
  channels.world_output = duplicate(world, "data-parallel output");
  if (std::ranges::any_of(groups, [](const auto& group) { return group.layout.has_relays; })) {
    const std::int32_t host_size = model.plan.group.local_size;
    const auto first =
        model.sharding_group.begin() + (model.group_rank - model.group_rank % host_size);
    channels.host = world.subgroup({first, first + host_size}, "host");
  }
  if (model.plan.group.size < model.plan.world.size &&
      model.config->replication.sync_interval > 0) {
    channels.replicas = world.subgroup(
        replica_group_of(model.config->replication, model.plan.world, model.world_rank),
        "replicas");
  }
  return channels;
}

}  // namespace shardsim
