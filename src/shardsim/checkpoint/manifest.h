#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/core/config.h"
#include "shardsim/os/file_system.h"
#include "shardsim/plan/plan.h"

namespace shardsim::io {

inline constexpr const char* kManifestName = "manifest.json";
/// Files have a checksum for each block, so that a reader of a part need not read the rest.
inline constexpr std::int64_t kBlockBytes = std::int64_t{1} << 18;

struct SavedFile {
  std::int64_t size = 0;
  std::vector<std::uint64_t> checksums;
};

using SavedFiles = std::map<std::string, SavedFile>;
/// Values by the scenario key that sets them.
using Settings = std::map<std::string, std::string>;

/// A grid of shards, without the empty ones, once for each replica.
struct SavedTable {
  std::string name;
  Settings identity;     ///< What a model that loads it must share.
  Settings initializer;  ///< What the rows that a sparse shard leaves out depend on.
  Settings addressing;   ///< What decides the rows that an id may have under managed collision.
  std::vector<std::int64_t> row_offsets;     ///< Of each row shard, and then the row count.
  std::vector<std::int64_t> column_offsets;  ///< Likewise.
  std::vector<std::int64_t> slot_counts;     ///< Of each row shard; 0 without managed collision.
  std::vector<std::string> files;            ///< By replica, then column block, then row shard.

  [[nodiscard]] std::int64_t row_shard_count() const { return count_of(row_offsets) - 1; }
  [[nodiscard]] std::int64_t block_count() const { return count_of(column_offsets) - 1; }
  [[nodiscard]] std::int64_t replica_count() const {
    return count_of(files) / (row_shard_count() * block_count());
  }
  [[nodiscard]] Range rows(std::int64_t row_shard) const {
    return {row_offsets[row_shard], row_offsets[row_shard + 1]};
  }
  [[nodiscard]] Range columns(std::int64_t block) const {
    return {column_offsets[block], column_offsets[block + 1]};
  }
};

struct Manifest {
  std::int64_t world_size = 0;
  DataPosition position;
  std::vector<SavedTable> tables;
  std::vector<std::string> tensors;  ///< The keys of TrainingState::tensors.
  /// The first also has what is not sharded: position weights and `tensors`.
  SavedFiles files;
};

/// All but `files`.
[[nodiscard]] SavedTable describe_table(const EmbeddingsConfig& config, const TableConfig& table,
                                        const TablePlan& plan);

/// "seed is 1 in the checkpoint, but 2 here", for each setting that differs; or nothing.
[[nodiscard]] std::string differences_of(const Settings& saved, const Settings& wanted);

/// Each save is a generation, whose files have names that no other save uses.
[[nodiscard]] std::string shard_file_name(std::int64_t generation, Rank rank, std::int64_t part);
[[nodiscard]] std::string draft_manifest_name(std::int64_t generation);
/// Nothing unless one of the two functions above made the name.
[[nodiscard]] std::optional<std::int64_t> generation_of(const std::string& name);

[[nodiscard]] std::string encode_manifest(const Manifest& manifest);
/// Throws FormatError.
[[nodiscard]] Manifest parse_manifest(std::string_view text);
/// Throws CheckpointError if it is missing, damaged, or of a newer format.
[[nodiscard]] Manifest read_manifest(FileSystem& files, const std::string& directory);

[[nodiscard]] CheckpointError damaged_file(const std::string& path, const std::string& cause);

}  // namespace shardsim::io
