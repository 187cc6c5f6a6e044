#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/os/file_system.h"

namespace shardsim::sim {

struct CheckpointPlace {
  FileSystem* files = nullptr;  ///< Null: there is no such checkpoint.
  std::string directory;

  explicit operator bool() const { return files != nullptr; }
};

/// What every rank of a run does with checkpoints.
struct CheckpointTask {
  CheckpointPlace load;  ///< Before the first step.
  CheckpointPlace save;  ///< After the last, unless there has been a finding.
  /// Called on every rank after the load, before it reports its first state.
  std::function<void(const DataPosition&, const std::vector<Conversion>&)> on_loaded;
};

}  // namespace shardsim::sim
