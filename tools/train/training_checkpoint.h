#pragma once

#include <string>
#include <vector>

#include "shardsim/os/file_system.h"
#include "tools/train/training.h"

// A whole DLRM in a checkpoint: its embeddings, its dense layers and their optimizer state, the
// epoch that comes next, and which samples were held out. Both calls are collective.
namespace shardsim::sim {

void save_training(const TrainingJob& job, const ModelAtRest& model, FileSystem& files,
                   const std::string& directory);

/// Returns what the user should know about state that did not carry over as it was. Dense layers of
/// another shape are a CheckpointError.
[[nodiscard]] std::vector<std::string> load_training(const TrainingJob& job,
                                                     const ModelAtRest& model, FileSystem& files,
                                                     const std::string& directory);

}  // namespace shardsim::sim
