#include "shardsim/device/cuda/status.h"

#include <fmt/core.h>

#include "shardsim/core/error.h"

namespace shardsim {

void require_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  // The runtime also keeps the error, and CUB would take it for its own.
  static_cast<void>(cudaGetLastError());
  const std::string message =
      fmt::format("{}: {} ({})", what, cudaGetErrorString(status), cudaGetErrorName(status));
  switch (status) {
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidPc:
    case cudaErrorHardwareStackError:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchOutOfResources:
    case cudaErrorInvalidConfiguration:
    case cudaErrorInvalidResourceHandle:
    case cudaErrorInvalidValue:
      throw InvariantError(message);
    default:
      throw EnvironmentError(message);
  }
}

}  // namespace shardsim
