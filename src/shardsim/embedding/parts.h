#pragma once

#include <functional>
#include <memory>

#include "shardsim/collision/remapper.h"
#include "shardsim/kernels/exchange_kernel.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/kernels/pool_kernel.h"
#include "shardsim/kernels/position_kernel.h"
#include "shardsim/kernels/route_kernel.h"
#include "shardsim/plan/split_rule.h"

namespace shardsim {

class CheckpointCodec;
class RemapStep;
class ReplicaKernel;
namespace dense {
class Math;
}

[[nodiscard]] std::shared_ptr<RemapStep> make_cpu_remap_step();
[[nodiscard]] std::shared_ptr<const ReplicaKernel> make_cpu_replica_kernel();

/// The replaceable parts that embeddings are built from. The defaults are the CPU's.
struct Parts {
  std::shared_ptr<const SplitRule> split_rule = std::make_shared<SplitRule>();
  std::shared_ptr<const RouteKernel> route_kernel = make_cpu_route_kernel();
  std::shared_ptr<const LookupKernel> fused_kernel = make_cpu_fused_kernel();
  std::shared_ptr<const LookupKernel> dense_kernel = make_cpu_dense_kernel();
  std::shared_ptr<const ExchangeKernel> exchange_kernel = make_cpu_exchange_kernel();
  std::shared_ptr<const PositionKernel> position_kernel = make_cpu_position_kernel();
  std::shared_ptr<const PoolKernel> pool_kernel = make_cpu_pool_kernel();
  std::shared_ptr<const ReplicaKernel> replica_kernel = make_cpu_replica_kernel();
  std::function<std::shared_ptr<RemapStep>()> make_remap_step = make_cpu_remap_step;
  /// The arithmetic of one model's dense layers. Empty: the CPU's.
  std::function<std::shared_ptr<dense::Math>()> make_dense_math;
  std::function<decltype(shardsim::make_remapper)> make_remapper = shardsim::make_remapper;
  std::shared_ptr<const CheckpointCodec> checkpoint_codec;  ///< Null: the standard one.
};

/// Those of the stream's device.
[[nodiscard]] inline Parts parts_for(Stream& stream) {
  const std::shared_ptr<Gpu> gpu = gpu_of(stream);
  return gpu ? gpu->kernels().make_parts() : Parts();
}

}  // namespace shardsim
