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
  /// The scenario's, even in a twin that runs without one.
  PipelineType pipeline = PipelineType::None;
  std::shared_ptr<Communicator> world;
  Device* device = nullptr;
  std::function<Device&(DeviceId)> find_device;
  std::function<decltype(shardsim::make_pipeline)> make_pipeline = shardsim::make_pipeline;
};

}  // namespace shardsim::sim
