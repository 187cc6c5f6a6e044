#pragma once

#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"

namespace shardsim {

/// The size of a sharding group, and how many consecutive members are sure to share a host.
[[nodiscard]] World sharding_group_shape(const ReplicationConfig& config, World world);

/// The number by which a plan names `rank`: its position in its sharding group.
[[nodiscard]] GroupRank rank_in_sharding_group(const ReplicationConfig& config, World world,
                                               WorldRank rank);

/// The world ranks that share a replica with `rank`, ascending. A plan's rank p is the p-th.
[[nodiscard]] std::vector<Rank> sharding_group_of(const ReplicationConfig& config, World world,
                                                  WorldRank rank);

/// The world ranks that hold the same shards as `rank`, one in each replica, ascending.
[[nodiscard]] std::vector<Rank> replica_group_of(const ReplicationConfig& config, World world,
                                                 WorldRank rank);

}  // namespace shardsim
