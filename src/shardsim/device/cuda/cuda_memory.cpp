#include "shardsim/device/cuda/cuda_memory.h"

#include <new>

#include "shardsim/device/block_cache.h"
#include "shardsim/device/cuda/status.h"

namespace shardsim {
namespace {

cudaMemLocation location_of_gpu(std::int32_t index) {
  cudaMemLocation location{};
  location.type = cudaMemLocationTypeDevice;
  location.id = index;
  return location;
}

}  // namespace

CudaMemory& CudaMemory::of_gpu(std::int32_t index) {
  static std::mutex mutex;
  static auto& by_index = *new std::map<std::int32_t, CudaMemory*>;
  const std::lock_guard lock(mutex);
  CudaMemory*& memory = by_index[index];
  if (memory == nullptr) memory = new CudaMemory(index);
  return *memory;
}

CudaMemory::CudaMemory(std::int32_t index) : index_(index) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = location_of_gpu(index);
  require_cuda(cudaMemPoolCreate(&scratch_pool_, &properties), "making a memory pool");
  // By default a pool gives its memory back at every synchronisation.
  std::uint64_t kept_bytes = UINT64_MAX;
  require_cuda(cudaMemPoolSetAttribute(scratch_pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
               "setting up a memory pool");
  // By default it may also make one stream wait for another, which can deadlock collectives.
  int may_add_waits = 0;
  require_cuda(cudaMemPoolSetAttribute(scratch_pool_, cudaMemPoolReuseAllowInternalDependencies,
                                       &may_add_waits),
               "setting up a memory pool");
}

void CudaMemory::note_queue_made() {
  const std::lock_guard lock(mutex_);
  ++queue_count_;
}

void CudaMemory::note_queue_destroyed() {
  const std::lock_guard lock(mutex_);
  if (--queue_count_ == 0) free_kept_blocks();
}

// CUDA aligns every allocation to at least 256 bytes.
void* CudaMemory::do_allocate(std::size_t size_bytes, std::size_t /*alignment*/) {
  const std::size_t capacity = block_capacity(size_bytes);
  {
    const std::lock_guard lock(mutex_);
    if (const auto kept = kept_blocks_.extract(capacity)) return kept.mapped();
  }
  require_cuda(cudaSetDevice(index_), "choosing the GPU");
  void* data = nullptr;
  const cudaError_t status = cudaMallocManaged(&data, capacity, cudaMemAttachGlobal);
  if (status == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    throw std::bad_alloc();
  }
  require_cuda(status, "allocating managed memory");
#if CUDART_VERSION >= 13000
  const cudaMemLocation location = location_of_gpu(index_);
#else
  const int location = index_;
#endif
  // Only advice: where it is refused, pages still move to whoever touches them.
  if (cudaMemAdvise(data, capacity, cudaMemAdviseSetPreferredLocation, location) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
  return data;
}

void CudaMemory::do_deallocate(void* data, std::size_t size_bytes, std::size_t /*alignment*/) {
  const std::lock_guard lock(mutex_);
  kept_blocks_.emplace(block_capacity(size_bytes), data);
  if (queue_count_ == 0) free_kept_blocks();
}

// A failure here was, or will be, reported by a call that can throw.
void CudaMemory::free_kept_blocks() {
  for (const auto& kept : kept_blocks_) static_cast<void>(cudaFree(kept.second));
  kept_blocks_.clear();
}

}  // namespace shardsim
