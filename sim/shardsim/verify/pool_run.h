#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "shardsim/embedding/sharded/pools.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// One rank's part in a scenario's pools.
class PoolRun {
 public:
  PoolRun(const Scenario& scenario, Communicator& world, Device& device,
          const PoolOptions& options);

  /// Updates each pool, unless the step evaluates, and then looks it up.
  void step(const StepInfo& step);
  void finish();

 private:
  const Scenario* scenario_;
  Rank rank_;
  std::unique_ptr<Stream> stream_;
  std::vector<std::variant<TensorPool, KeyedJaggedTensorPool>> pools_;
};

}  // namespace shardsim::sim
