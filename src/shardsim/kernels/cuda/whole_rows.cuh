#pragma once

#include <span>
#include <vector>

#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/gpu_kernels.h"

namespace shardsim::SHARDSIM_GPU {

/// GpuKernels::move_rows. A write requires distinct rows that are held.
void move_rows(GpuQueue& queue, RowAction action, const std::vector<PlacedRows>& stores,
               std::span<float> buffer = {}, float divisor = 1);

}  // namespace shardsim::SHARDSIM_GPU
