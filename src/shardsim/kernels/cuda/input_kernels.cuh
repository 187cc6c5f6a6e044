#pragma once

#include <memory>

#include "shardsim/kernels/cuda/prelude.cuh"
#include "shardsim/kernels/pool_kernel.h"
#include "shardsim/kernels/position_kernel.h"
#include "shardsim/kernels/route_kernel.h"

namespace shardsim::SHARDSIM_GPU {

[[nodiscard]] std::shared_ptr<const RouteKernel> make_route_kernel();
[[nodiscard]] std::shared_ptr<const PositionKernel> make_position_kernel();
[[nodiscard]] std::shared_ptr<const PoolKernel> make_pool_kernel();

}  // namespace shardsim::SHARDSIM_GPU
