#pragma once

#include <memory>

#include "shardsim/kernels/cuda/prelude.cuh"
#include "shardsim/kernels/exchange_kernel.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/kernels/pool_kernel.h"
#include "shardsim/kernels/position_kernel.h"
#include "shardsim/kernels/route_kernel.h"

namespace shardsim::SHARDSIM_GPU {

[[nodiscard]] std::shared_ptr<const RouteKernel> make_route_kernel();
[[nodiscard]] std::shared_ptr<const PositionKernel> make_position_kernel();
[[nodiscard]] std::shared_ptr<const PoolKernel> make_pool_kernel();

/// A warp for each bag and row, with the optimizer applied inside backward.
[[nodiscard]] std::shared_ptr<const LookupKernel> make_fused_kernel();
/// A thread for each element: a lookup, then explicit gradients, then a separate optimizer step.
[[nodiscard]] std::shared_ptr<const LookupKernel> make_dense_kernel();
[[nodiscard]] std::shared_ptr<const ExchangeKernel> make_exchange_kernel();

}  // namespace shardsim::SHARDSIM_GPU
