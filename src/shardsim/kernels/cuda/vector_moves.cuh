#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/exchange_kernel.h"

namespace shardsim::SHARDSIM_GPU::vector_moves {

/// Makes the moves as if one after another. `divisions` is empty, or has one for each move, whose
/// bags then divide what that move reads.
void enqueue_moves(Stream& stream, Work work, const Tensor<float>& from, const Tensor<float>& to,
                   const std::vector<VectorMove>& moves,
                   const std::vector<MeanDivision>& divisions);

}  // namespace shardsim::SHARDSIM_GPU::vector_moves
