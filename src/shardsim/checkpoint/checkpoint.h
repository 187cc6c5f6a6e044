#pragma once

#include <string>
#include <vector>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/os/file_system.h"

// Saving and loading are collective over the world that the embeddings were made on, use the stream
// that they were made on, and block the host. All ranks see the same directory. If one rank fails,
// all throw its error: a CheckpointError, or an EnvironmentError for a full or failing disk.
//
// Rank 0 locks the directory for the whole job. A save waits for other saves and for loads, and a
// load waits for a save.
namespace shardsim {

/// Replaces a checkpoint in `directory` atomically, unless its tables have other names or shapes.
/// No step may be in flight, so drain a pipeline first. Rank 0's `state` is the one that is saved.
void save_checkpoint(Stream& stream, Communicator& world, FileSystem& files,
                     const std::string& directory, const ShardedEmbeddings& embeddings,
                     const TrainingState& state);

struct LoadedCheckpoint {
  TrainingState state;
  /// By table, over all ranks. Show the user their `warnings_of`.
  std::vector<Conversion> conversions;
};

/// Loads a checkpoint of any plan and world size into embeddings that have taken no step. After an
/// error they are partly loaded, and of no use.
[[nodiscard]] LoadedCheckpoint load_checkpoint(Stream& stream, Communicator& world,
                                               FileSystem& files, const std::string& directory,
                                               ShardedEmbeddings& embeddings);

/// Not collective. Checks that the checkpoint is of this model and that every byte is as it was
/// saved, and returns its position.
[[nodiscard]] DataPosition verify_checkpoint(FileSystem& files, const std::string& directory,
                                             const EmbeddingsConfig& config,
                                             const ShardingPlan& plan);

/// Not collective. Makes the directory, and throws now what a save would throw about it after hours
/// of training.
void prepare_checkpoint_directory(FileSystem& files, const std::string& directory,
                                  const EmbeddingsConfig& config, bool saves_tensors = true);

}  // namespace shardsim
