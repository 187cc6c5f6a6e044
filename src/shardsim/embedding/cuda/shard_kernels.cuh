#pragma once

#include <memory>

#include "shardsim/embedding/parts.h"
#include "shardsim/kernels/cuda/prelude.cuh"

namespace shardsim::SHARDSIM_GPU {

[[nodiscard]] std::shared_ptr<RemapStep> make_remap_step();
[[nodiscard]] std::shared_ptr<const ReplicaKernel> make_replica_kernel();
/// In train/cuda/. Throws EnvironmentError if cuBLAS is not installed.
[[nodiscard]] std::shared_ptr<dense::Math> make_dense_math();

}  // namespace shardsim::SHARDSIM_GPU
