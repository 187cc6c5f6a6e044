#pragma once

#include <vector>

#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"

// The routines of the fused kernel that sum gradients by row.
namespace shardsim::SHARDSIM_GPU::table_lookup {

void fused_update(Launcher& gpu, const CheckedBatch& batch, Span<const float> gradients,
                  Span<const StoreStep> steps);
void fused_row_gradients(Launcher& gpu, const CheckedBatch& batch, Span<const float> gradients,
                         const std::vector<GradientList>& results);

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
