#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim {

/// `ReplicatedRowWise` gives each host a whole copy, split by rows over its ranks, so that lookups
/// stay within the host.
enum class PoolSharding : std::uint8_t { RowWise, ReplicatedRowWise };

struct PoolFeature {
  std::string name;
  std::int64_t max_length = 0;

  friend bool operator==(const PoolFeature&, const PoolFeature&) = default;
};

/// A store of one entry per id, which is written and read but not trained. A tensor pool's entries
/// are `dim` floats, zero at first. A KJT pool's are one bag per feature, empty at first.
struct PoolConfig {
  std::string name;
  std::int64_t pool_size = 0;
  std::int64_t dim = 0;
  std::vector<PoolFeature> feature_max_lengths;  ///< Given for a KJT pool, in place of `dim`.
  bool weighted = false;                         ///< A KJT pool keeps a weight with each id.
  PoolSharding sharding_type = PoolSharding::RowWise;
  /// The device of each row shard, cycling. Nothing else decides where a shard lives. Left empty,
  /// each is on its rank's own device.
  std::vector<DeviceId> device_map;
};

}  // namespace shardsim
