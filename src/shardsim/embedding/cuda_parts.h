#pragma once

#include "shardsim/embedding/parts.h"

namespace shardsim {

/// The parts for streams of a CUDA GPU. Throws EnvironmentError if nvcc had no part in the build.
[[nodiscard]] Parts make_cuda_parts();

}  // namespace shardsim
