#include "tests/stand_ins/cuda_runtime.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/stand_ins/nccl/stand_in.h"

namespace cuda_stand_in {
namespace {

thread_local int current_gpu = 0;
std::atomic<cudaError_t> sticky_error = cudaSuccess;

struct Commands {
  /// Runs commands, as far as they can go, until `count` have ended.
  bool advance_to(std::int64_t count) {
    const std::unique_lock running(run_mutex, std::try_to_lock);
    while (running && ended_count < count) {
      std::unique_lock lock(mutex);
      const std::function<bool()> command = waiting.front();
      lock.unlock();
      if (!command()) break;
      lock.lock();
      waiting.pop_front();
      ++ended_count;
    }
    return ended_count >= count;
  }

  int gpu = current_gpu;
  std::mutex mutex;
  std::recursive_mutex run_mutex;
  std::deque<std::function<bool()>> waiting;
  std::atomic<std::int64_t> given_count = 0;
  std::atomic<std::int64_t> ended_count = 0;
};

struct Point {
  [[nodiscard]] bool is_reached() const { return !stream || stream->advance_to(position); }

  int gpu = current_gpu;
  std::shared_ptr<Commands> stream;
  std::int64_t position = 0;
};

/// What a handle stands for, by its address. One that is not here is invalid.
template <typename T>
class Handles {
 public:
  template <typename Handle>
  cudaError_t add(Handle* handle, void* address, std::shared_ptr<T> object) {
    const std::lock_guard lock(mutex_);
    objects_[address] = std::move(object);
    *handle = static_cast<Handle>(address);
    return cudaSuccess;
  }
  std::shared_ptr<T> find(void* handle, bool removes = false) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    if (found == objects_.end()) return nullptr;
    return removes ? objects_.extract(found).mapped() : found->second;
  }
  cudaError_t remove(void* handle) {
    return find(handle, true) ? cudaSuccess : cudaErrorInvalidValue;
  }
  [[nodiscard]] std::size_t size() const { return objects_.size(); }

 private:
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<T>> objects_;
};

Handles<Commands> streams;
Handles<Point> events;
Handles<std::byte[]> blocks;

cudaError_t allocate(void** data, std::size_t size_bytes) {
  if (size_bytes == 0) return cudaErrorInvalidValue;
  constexpr std::align_val_t kAlignment{256};
  auto* const block = static_cast<std::byte*>(::operator new(size_bytes, kAlignment));
  std::memset(block, 0xCD, size_bytes);
  return blocks.add(data, block,
                    {block, [](std::byte* old) { ::operator delete(old, kAlignment); }});
}

cudaError_t give(cudaStream_t handle, std::function<bool()> command) {
  const std::shared_ptr<Commands> stream = streams.find(handle);
  if (!stream) return cudaErrorInvalidResourceHandle;
  const std::lock_guard lock(stream->mutex);
  stream->waiting.push_back(std::move(command));
  ++stream->given_count;
  return cudaSuccess;
}

cudaError_t await(const Point& point) {
  while (!point.is_reached()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  return sticky_error;
}

}  // namespace

void enqueue(void* stream, std::function<bool()> command) {
  give(static_cast<cudaStream_t>(stream), std::move(command));
}
void set_sticky_error(cudaError_t status) { sticky_error = status; }
std::size_t open_handle_count() { return streams.size() + events.size() + blocks.size(); }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

cudaError_t __wrap_cudaGetLastError() { return cudaSuccess; }

cudaError_t __wrap_cudaGetDeviceCount(int* count) {
  *count = kGpuCount;
  return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= kGpuCount) return cudaErrorInvalidDevice;
  nccl_stand_in_set_device(current_gpu = gpu);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {.name = "stand-in"};
  properties->major = 8;
  properties->multiProcessorCount = properties->concurrentManagedAccess =
      properties->memoryPoolsSupported = 1;
  return cudaSuccess;
}

// The toolkit's version 12 gives the function this name.
cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int gpu) {
  return __wrap_cudaGetDeviceProperties(properties, gpu);
}

cudaError_t __wrap_cudaMemPoolCreate() { return cudaSuccess; }
cudaError_t __wrap_cudaMemPoolSetAttribute() { return cudaSuccess; }
cudaError_t __wrap_cudaMemAdvise() { return cudaSuccess; }

cudaError_t __wrap_cudaMallocManaged(void** data, std::size_t size_bytes, unsigned /*flags*/) {
  return allocate(data, size_bytes);
}
cudaError_t __wrap_cudaMallocHost(void** data, std::size_t size_bytes) {
  return allocate(data, size_bytes);
}
cudaError_t __wrap_cudaMallocFromPoolAsync(void** data, std::size_t size_bytes,
                                           cudaMemPool_t /*pool*/, cudaStream_t stream) {
  return streams.find(stream) ? allocate(data, size_bytes) : cudaErrorInvalidResourceHandle;
}
cudaError_t __wrap_cudaFree(void* data) { return blocks.remove(data); }
cudaError_t __wrap_cudaFreeHost(void* data) { return blocks.remove(data); }
cudaError_t __wrap_cudaFreeAsync(void* data, cudaStream_t stream) {
  const auto block = blocks.find(data, true);
  return block ? give(stream, [block] { return true; }) : cudaErrorInvalidValue;
}

cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned /*flags*/) {
  const auto stream = std::make_shared<Commands>();
  return streams.add(handle, stream.get(), stream);
}
cudaError_t __wrap_cudaStreamDestroy(cudaStream_t stream) { return streams.remove(stream); }
cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t handle) {
  const auto stream = streams.find(handle);
  if (!stream) return cudaErrorInvalidResourceHandle;
  return await({.stream = stream, .position = stream->given_count});
}
cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle,
                                       unsigned /*flags*/) {
  const auto event = events.find(handle);
  if (!event) return cudaErrorInvalidResourceHandle;
  return give(stream, [point = *event] { return point.is_reached(); });
}

cudaError_t __wrap_cudaMemsetAsync(void* to, int byte, std::size_t size_bytes,
                                   cudaStream_t stream) {
  return give(stream, [=] { return std::memset(to, byte, size_bytes) == to; });
}
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, std::size_t size_bytes,
                                   cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return give(stream, [=] { return std::memcpy(to, from, size_bytes) == to; });
}

cudaError_t __wrap_cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned /*flags*/) {
  const auto event = std::make_shared<Point>();
  return events.add(handle, event.get(), event);
}
cudaError_t __wrap_cudaEventDestroy(cudaEvent_t event) { return events.remove(event); }
cudaError_t __wrap_cudaEventRecord(cudaEvent_t event_handle, cudaStream_t stream_handle) {
  const auto event = events.find(event_handle);
  const auto stream = streams.find(stream_handle);
  if (!event || !stream || event->gpu != stream->gpu) return cudaErrorInvalidResourceHandle;
  event->stream = stream;
  event->position = stream->given_count;
  return cudaSuccess;
}
cudaError_t __wrap_cudaEventSynchronize(cudaEvent_t handle) {
  const auto event = events.find(handle);
  return event ? await(*event) : cudaErrorInvalidResourceHandle;
}
cudaError_t __wrap_cudaEventQuery(cudaEvent_t handle) {
  const auto event = events.find(handle);
  if (!event) return cudaErrorInvalidResourceHandle;
  return event->is_reached() ? sticky_error.load() : cudaErrorNotReady;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace cuda_stand_in
