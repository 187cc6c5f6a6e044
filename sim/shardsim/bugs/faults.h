#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "shardsim/bugs/rank_parts.h"

// The faulty substitutes, by the part that they replace, and what they share.
namespace shardsim::sim::faults {

struct Fault {
  std::string_view bug;  ///< Its folder under fixtures/bugs/.
  void (*apply)(RankParts& parts) = nullptr;
  const char* dropped_wait = nullptr;
};

[[nodiscard]] std::vector<Fault> plan_faults();
[[nodiscard]] std::vector<Fault> router_faults();
[[nodiscard]] std::vector<Fault> kernel_faults();
[[nodiscard]] std::vector<Fault> remapper_faults();
[[nodiscard]] std::vector<Fault> pipeline_faults();
[[nodiscard]] std::vector<Fault> communicator_faults();
[[nodiscard]] std::vector<Fault> codec_faults();
[[nodiscard]] std::vector<Fault> device_faults();

/// The plan that the parts would run as they are now.
[[nodiscard]] ShardingPlan plan_of(const RankParts& parts);

/// Calls `hook` once the embeddings exist, with the stream that they were made on.
void after_building(RankParts& parts, std::function<void(Stream&, ShardedEmbeddings&)> hook);

/// Whether the samples of the batch share bags, so that its features may differ in size.
[[nodiscard]] bool is_variable(const KeyedJaggedTensor& batch);

// Each function wraps one of the parts in another that forwards everything but the calls given, so
// a substitute says only what it does differently.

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
