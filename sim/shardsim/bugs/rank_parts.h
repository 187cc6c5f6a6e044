#pragma once

#include <functional>
#include <memory>

#include "shardsim/train/pipeline.h"

namespace shardsim::sim {

/// All that one copy of the model on one rank is built from. Each copy has its own, so a substitute
/// may keep state.
struct RankParts {
  EmbeddingsConfig config;
  ShardingOptions sharding;
  /// The scenario's, even in an unfused reference that runs without one.
  PipelineType pipeline = PipelineType::None;
  std::shared_ptr<Communicator> world;
  Device* device = nullptr;
  std::function<Device&(DeviceId)> find_device;
  std::function<decltype(shardsim::make_pipeline)> make_pipeline = shardsim::make_pipeline;
  /// A substitute calls this when its faulty code meets the feature that the bug is about, whether
  /// or not the sizes make it go wrong.
  std::function<void()> note_run = [] {};
};

}  // namespace shardsim::sim
