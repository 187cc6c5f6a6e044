#pragma once

#include <cuda_runtime_api.h>

namespace shardsim {

/// Unless `status` is success, throws, naming `what`: an InvariantError if the fault is the
/// caller's or a kernel's, and otherwise an EnvironmentError.
void require_cuda(cudaError_t status, const char* what);

}  // namespace shardsim
