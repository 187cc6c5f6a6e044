#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "shardsim/checkpoint/checkpoint_codec.h"
#include "shardsim/checkpoint/manifest.h"
#include "shardsim/checkpoint/shard_loader.h"

namespace shardsim::io {

/// What to write for one shard. Rows are global.
struct ShardContents {
  RowList rows;
  ShardCounters counters;
  /// One of kValueFields, for a chunk of `rows`.
  std::function<std::vector<float>(ShardField, std::span<const std::int64_t>)> read;
};

/// Where a save goes. The files of a generation mean nothing until its manifest is in place. Hold
/// the directory's exclusive lock from `begin` to `commit` or `abandon`.
class SaveDirectory {
 public:
  SaveDirectory(FileSystem& files, std::string directory);

  /// One that the directory has no file of. Throws if it has a manifest that cannot be read.
  [[nodiscard]] std::int64_t next_generation() const;
  /// Returns the next generation. Refuses to replace a checkpoint whose tables have other names or
  /// shapes than those of `config`, or that has tensors such as dense layers if the save has none.
  [[nodiscard]] std::int64_t begin(const EmbeddingsConfig& config, bool saves_tensors) const;
  /// Switches to the new manifest in one step, and then removes the earlier generations. If it
  /// fails before the switch, it removes the new one instead.
  void commit(std::int64_t generation, const Manifest& manifest) const;
  /// Removes what it can of a generation that will not be committed.
  void abandon(std::int64_t generation) const;
  /// Removes what it can of the saves from `first_generation` on that were killed halfway. It takes
  /// the lock itself, and leaves them to the next save if another job keeps it.
  void remove_leftovers(std::int64_t first_generation) const;

  [[nodiscard]] FileSystem& files() const { return *files_; }
  [[nodiscard]] std::string path_of(const std::string& name) const {
    return directory_ + "/" + name;
  }

 private:
  void remove_generations(Range generations) const;

  FileSystem* files_;
  std::string directory_;
};

/// Decides which rank writes each shard to which file, and writes them. A rank's n-th file has its
/// n-th shard of every table, so keys need no suffix.
class CheckpointWriter {
 public:
  /// `keeps_replicas` says, for each table, whether to write every 2D replica or just the first.
  /// The arguments outlive this.
  CheckpointWriter(const SaveDirectory& directory, std::int64_t generation,
                   const CheckpointCodec& codec, const EmbeddingsConfig& config,
                   const ShardingPlan& plan, const std::vector<bool>& keeps_replicas);

  /// Writes and syncs one rank's files. Rank 0's first also gets `unsharded`.
  [[nodiscard]] SavedFiles write(
      Rank rank, const std::function<ShardContents(ShardAddress)>& contents_of,
      const std::vector<std::pair<std::string, SavedTensor>>& unsharded) const;
  [[nodiscard]] Manifest manifest(const TrainingState& state, SavedFiles files) const;

 private:
  const SaveDirectory* directory_;
  std::int64_t generation_;
  const CheckpointCodec* codec_;
  const EmbeddingsConfig* config_;
  const ShardingPlan* plan_;
  std::vector<SavedTable> tables_;
  std::vector<std::vector<std::vector<ShardAddress>>> shards_;  ///< By rank, then by file.
};

}  // namespace shardsim::io
