#include "shardsim/verify/pool_run.h"

#include "shardsim/scenario/batches/pool_traffic.h"

namespace shardsim::sim {

PoolRun::PoolRun(const Scenario& scenario, Communicator& world, Device& device,
                 const PoolOptions& options)
    : scenario_(&scenario), rank_(world.rank()) {
  if (scenario.pools.empty()) return;
  stream_ = device.create_stream("pools");
  for (const PoolConfig& pool : scenario.pools) {
    if (pool.dim > 0) {
      pools_.emplace_back(TensorPool(pool, world, *stream_, options));
    } else {
      pools_.emplace_back(KeyedJaggedTensorPool(pool, world, *stream_, options));
    }
  }
}

void PoolRun::step(const StepInfo& step) {
  for (std::size_t index = 0; index < pools_.size(); ++index) {
    const PoolTraffic traffic = draw_pool_traffic(*scenario_, index, step.step, rank_);
    if (auto* tensors = std::get_if<TensorPool>(&pools_[index])) {
      if (step.training)
        tensors->update(traffic.updated_ids, upload(*stream_, traffic.values, "pool update"));
      static_cast<void>(tensors->lookup(traffic.looked_up_ids));
    } else {
      auto& bags = std::get<KeyedJaggedTensorPool>(pools_[index]);
      if (step.training) bags.update(traffic.updated_ids, traffic.bags);
      static_cast<void>(bags.lookup(traffic.looked_up_ids));
    }
  }
}

void PoolRun::finish() {
  if (stream_) stream_->synchronize();
}

}  // namespace shardsim::sim
