#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

// A stand-in for the part of the CUDA runtime that device/cuda calls. It is not CUDA: it has no
// kernels, and its GPUs are host memory. It is as late as CUDA may be: a command runs only when the
// host waits for it or asks about it, so a missing wait gives a wrong result every time.
namespace cuda_stand_in {

inline constexpr int kGpuCount = 3;

/// `command` is called until it says that it has ended.
void enqueue(void* stream, std::function<bool()> command);
/// From now on, each call that waits returns `status`, as after a kernel's fault.
void set_sticky_error(cudaError_t status);
/// Streams, events and blocks of memory that have not been given back.
[[nodiscard]] std::size_t open_handle_count();

}  // namespace cuda_stand_in
