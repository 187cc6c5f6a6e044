#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardsim/bugs/rank_parts.h"

// Each function wraps one of the parts in another that forwards everything but the calls given, so
// a substitute says only what it does differently.
namespace shardsim::sim::faults {

/// The arguments of RouteKernel::route, to be changed at will before `forward` passes them on.
struct RouteCall {
  const RouteKernel& kernel;
  Stream& stream;
  std::shared_ptr<const RouteTable> table;
  KeyedJaggedTensor batch;
  std::vector<KeyedJaggedTensor::Key> keys;
  StepInfo step;
  RoutedIds routed;

  void forward() const { kernel.route(stream, table, batch, keys, step, routed); }
};

void wrap_router(RankParts& parts, std::function<void(RouteCall&)> route);

/// Those left empty change nothing.
struct KernelHooks {
  using Gradients = std::function<Tensor<float>(Stream&, const LookupBatch&, const Tensor<float>&)>;

  std::function<void(const LookupKernel&, Stream&, const LookupBatch&, const Tensor<float>&)>
      forward;
  Gradients before_update;            ///< Gives the gradients that the optimizer is to use.
  Gradients before_weight_gradients;  ///< Gives those that the ids' weights are to learn from.
};

/// Wraps the fused and the dense kernel alike.
void wrap_kernels(RankParts& parts, const KernelHooks& hooks);

struct RemapCall {
  Remapper& remapper;
  const Remapper* wrapper;  ///< What the shard holds.
  const TableConfig& table;
  StepInfo step;
  std::span<const RemapRun> runs;

  [[nodiscard]] std::vector<std::int64_t> forward() const { return remapper.remap(step, runs); }
};

void wrap_remappers(RankParts& parts, std::function<std::vector<std::int64_t>(RemapCall&)> remap);

/// Wraps the world, and every group that is made from it. `enqueue` is given the group underneath.
void wrap_communicators(RankParts& parts,
                        std::function<void(Communicator&, Stream&, Collective)> enqueue);

}  // namespace shardsim::sim::faults
