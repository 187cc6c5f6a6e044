#include "shardsim/plan/replication.h"

#include <numeric>

namespace shardsim {
namespace {

/// World rank = replica × replica_stride + member × member_stride.
struct ReplicaGrid {
  std::int32_t member_count = 1;
  std::int32_t replica_count = 1;
  std::int32_t member_stride = 1;
  std::int32_t replica_stride = 1;
};

ReplicaGrid replica_grid(const ReplicationConfig& config, World world) {
  const std::int32_t members =
      config.sharding_group_size > 0 ? config.sharding_group_size : world.size;
  const std::int32_t replicas = world.size / members;
  if (config.use_inter_host_allreduce) return {members, replicas, 1, members};
  return {members, replicas, replicas, 1};
}

/// The `count` ranks, `stride` apart, of which `rank` is one.
std::vector<Rank> line_through(Rank rank, std::int32_t count, std::int32_t stride) {
  const Rank first = rank - rank / stride % count * stride;
  std::vector<Rank> ranks(count);
  for (std::int32_t i = 0; i < count; ++i) ranks[i] = first + i * stride;
  return ranks;
}

}  // namespace

World sharding_group_shape(const ReplicationConfig& config, World world) {
  const ReplicaGrid grid = replica_grid(config, world);
  // Unless the stride divides a host, some replica's neighbours straddle a host boundary.
  if (world.local_size % grid.member_stride != 0) return {grid.member_count, 1};
  return {grid.member_count, std::gcd(grid.member_count, world.local_size / grid.member_stride)};
}

GroupRank rank_in_sharding_group(const ReplicationConfig& config, World world, WorldRank rank) {
  const ReplicaGrid grid = replica_grid(config, world);
  return GroupRank{to_underlying(rank) / grid.member_stride % grid.member_count};
}

std::vector<Rank> sharding_group_of(const ReplicationConfig& config, World world, WorldRank rank) {
  const ReplicaGrid grid = replica_grid(config, world);
  return line_through(to_underlying(rank), grid.member_count, grid.member_stride);
}

std::vector<Rank> replica_group_of(const ReplicationConfig& config, World world, WorldRank rank) {
  const ReplicaGrid grid = replica_grid(config, world);
  return line_through(to_underlying(rank), grid.replica_count, grid.replica_stride);
}

}  // namespace shardsim
