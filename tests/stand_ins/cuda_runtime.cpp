#include "tests/stand_ins/cuda_runtime.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "shardsim/runtime/simt/machine.h"
#include "tests/stand_ins/nccl/stand_in.h"

namespace cuda_stand_in {
namespace {

namespace simt = shardsim::sim::simt;

thread_local int current_gpu = 0;
int first_visible_gpu = 0;
std::atomic<std::size_t> used_bytes = 0;
std::atomic<cudaError_t> sticky_error = cudaSuccess;

std::mutex calls_mutex;
Calls calls;
std::set<int> contexts;

/// Any call that is not about the GPUs as such opens a context on the thread's current one.
void note(int Calls::*kind = nullptr) {
  const std::lock_guard lock(calls_mutex);
  if (kind != nullptr) ++(calls.*kind);
  contexts.insert(current_gpu);
}

bool is_on_gpu(const void* address) { return simt::reach(address) != address; }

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
    note(&Calls::allocations);
    const std::lock_guard lock(mutex_);
    objects_[address] = std::move(object);
    *handle = static_cast<Handle>(address);
    return cudaSuccess;
  }
  std::shared_ptr<T> find(void* handle, bool removes = false) {
    note(removes ? &Calls::allocations : nullptr);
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
  if (size_bytes > kGpuBytes - used_bytes) return cudaErrorMemoryAllocation;
  used_bytes += size_bytes;
  std::byte* const block = simt::allocate_device(size_bytes);
  std::memset(simt::reach(block), 0xCD, size_bytes);
  return blocks.add(data, block, {block, [size_bytes](std::byte* old) {
                                    used_bytes -= size_bytes;
                                    simt::free_device(old, size_bytes);
                                  }});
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
  note(&Calls::waits);
  while (!point.is_reached()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  return sticky_error;
}

}  // namespace

void enqueue(void* stream, std::function<bool()> command) {
  give(static_cast<cudaStream_t>(stream), std::move(command));
}
void launch(void* stream, std::function<void()> kernel) {
  note(&Calls::launches);
  enqueue(stream, [kernel = std::move(kernel)] {
    kernel();
    return true;
  });
}

Calls take_calls() {
  const std::lock_guard lock(calls_mutex);
  return std::exchange(calls, {});
}

std::set<int> take_contexts() {
  const std::lock_guard lock(calls_mutex);
  return std::exchange(contexts, {});
}

void set_first_visible_gpu(int gpu) { first_visible_gpu = gpu; }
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
  current_gpu = gpu;
  note();
  nccl_stand_in_set_device(first_visible_gpu + gpu);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {.name = "stand-in"};
  properties->major = 8;
  properties->multiProcessorCount = properties->memoryPoolsSupported = 1;
  properties->uuid.bytes[15] = static_cast<char>(first_visible_gpu + gpu);
  return cudaSuccess;
}

// The toolkit's version 12 gives the function this name.
cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int gpu) {
  return __wrap_cudaGetDeviceProperties(properties, gpu);
}

cudaError_t __wrap_cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  note();
  *total = kGpuBytes;
  *free = kGpuBytes - used_bytes;
  return cudaSuccess;
}

cudaError_t __wrap_cudaMemPoolCreate(cudaMemPool_t* handle, const cudaMemPoolProps* /*props*/) {
  const std::shared_ptr<std::byte[]> pool(new std::byte[1]);
  return blocks.add(handle, pool.get(), pool);
}
cudaError_t __wrap_cudaMemPoolSetAttribute() { return cudaSuccess; }
cudaError_t __wrap_cudaMemPoolDestroy(cudaMemPool_t pool) { return blocks.remove(pool); }

cudaError_t __wrap_cudaMalloc(void** data, std::size_t size_bytes) {
  return allocate(data, size_bytes);
}
cudaError_t __wrap_cudaMallocHost(void** data, std::size_t size_bytes) {
  const std::shared_ptr<std::byte[]> block(new std::byte[size_bytes]);
  std::memset(block.get(), 0xCD, size_bytes);
  return blocks.add(data, block.get(), block);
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
  note(&Calls::copies);
  if (!is_on_gpu(to)) return cudaErrorInvalidValue;
  return give(stream, [=] { return std::memset(simt::reach(to), byte, size_bytes) != nullptr; });
}
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, std::size_t size_bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  note(&Calls::copies);
  if (is_on_gpu(to) == (kind == cudaMemcpyDeviceToHost) ||
      is_on_gpu(from) == (kind == cudaMemcpyHostToDevice)) {
    return cudaErrorInvalidValue;
  }
  return give(stream, [=] {
    return std::memcpy(simt::reach(to), simt::reach(from), size_bytes) != nullptr;
  });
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
