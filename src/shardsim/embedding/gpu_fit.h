#pragma once

#include <cstdint>

#include "shardsim/core/config.h"
#include "shardsim/device/gpu.h"
#include "shardsim/plan/plan.h"

// Which shards a GPU has room to hold whole.
namespace shardsim {

struct GpuUse {
  /// Whether the GPU's room, and not the config's limit, decides which `auto` shards are flat.
  bool decides_storage = true;
  std::int32_t copy_count = 1;  ///< Of each shard.
  /// The processes that use the GPU, this one included. Each leaves the others their share.
  std::int32_t process_count = 1;
};

/// The `flat_shard_limit_bytes` for the shards of these world ranks, if all are on `gpu`. Throws
/// EnvironmentError, with the table and the shortfall, if those that must be flat do not fit.
[[nodiscard]] std::int64_t flat_limit_on_gpu(const EmbeddingsConfig& config,
                                             const ShardingPlan& plan, Range ranks, Gpu& gpu,
                                             const GpuUse& use);

}  // namespace shardsim
