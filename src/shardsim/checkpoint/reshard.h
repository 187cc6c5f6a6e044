#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/core/config.h"
#include "shardsim/os/file_system.h"
#include "shardsim/plan/plan.h"

namespace shardsim {

struct ReshardOptions {
  /// Left out: everything is read, checked and counted, and nothing is written. It may be the
  /// checkpoint's own directory.
  std::optional<std::string> destination;
  /// A shard whose weights and optimizer state take no more than this is written whole, untouched
  /// rows included. Others keep their saved form.
  std::int64_t whole_shard_limit_bytes = 0;
};

struct ReshardedTable {
  Conversion conversion;
  bool whole = true;  ///< No shard leaves out its untouched rows.
};

struct ReshardResult {
  std::int64_t saved_world_size = 0;
  DataPosition position;
  std::vector<ReshardedTable> tables;  ///< In the config's order.
  std::vector<std::string> files;      ///< The shard files that were written.
};

/// Writes what the ranks of `plan` would save just after loading the checkpoint, in one process and
/// atomically. Vectors are streamed; memory follows only the resident ids and the row numbers of
/// sparse shards. It locks both directories, and refuses a destination, as a load and a save do.
[[nodiscard]] ReshardResult reshard_checkpoint(FileSystem& files, const std::string& directory,
                                               const EmbeddingsConfig& config,
                                               const ShardingPlan& plan,
                                               const ReshardOptions& options);

/// The same tables, each in one piece, for a world of one rank of any size.
[[nodiscard]] EmbeddingsConfig unsharded(EmbeddingsConfig config);

}  // namespace shardsim
