#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <set>

// A stand-in for the part of the CUDA runtime that device/cuda calls. It is not CUDA: its memory
// and kernels are the emulator's. It is as late as CUDA may be: a command runs only when the host
// waits for it or asks about it, so a missing wait gives a wrong result every time.
namespace cuda_stand_in {

inline constexpr int kGpuCount = 3;
inline constexpr std::size_t kGpuBytes = std::size_t{1} << 30U;

/// Calls of the runtime, by kind.
struct Calls {
  int launches = 0;  ///< A sort or a scan counts as one.
  int copies = 0;    ///< And fills.
  int waits = 0;
  int allocations = 0;  ///< And frees, of memory of any kind, events and streams.
};

/// Those since the last time.
[[nodiscard]] Calls take_calls();
/// The GPUs on which calls since the last time would have opened a context.
[[nodiscard]] std::set<int> take_contexts();
/// The index of the first GPU in the machine, as a scheduler hides those before it.
void set_first_visible_gpu(int gpu);

/// `command` is called until it says that it has ended.
void enqueue(void* stream, std::function<bool()> command);
/// For sim::set_foreign_launcher.
void launch(void* stream, std::function<void()> kernel);
/// From now on, each call that waits returns `status`, as after a kernel's fault.
void set_sticky_error(cudaError_t status);
/// Streams, events and blocks of memory that have not been given back.
[[nodiscard]] std::size_t open_handle_count();

}  // namespace cuda_stand_in
