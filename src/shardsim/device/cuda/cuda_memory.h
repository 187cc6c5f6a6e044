#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <memory_resource>
#include <mutex>

namespace shardsim {

/// One GPU's memory: managed blocks that prefer it, and a pool for scratch.
///
/// cudaFree may wait for the whole GPU, where a collective may be waiting for this very thread. So
/// a freed block is kept for the next request of its size, until the GPU has no queue left.
class CudaMemory final : public std::pmr::memory_resource {
 public:
  /// Never destroyed, since the CUDA runtime may shut down before the last tensor goes.
  [[nodiscard]] static CudaMemory& of_gpu(std::int32_t index);

  [[nodiscard]] cudaMemPool_t scratch_pool() const { return scratch_pool_; }
  void note_queue_made();
  void note_queue_destroyed();

 private:
  explicit CudaMemory(std::int32_t index);

  void* do_allocate(std::size_t size_bytes, std::size_t alignment) override;
  void do_deallocate(void* data, std::size_t size_bytes, std::size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
  void free_kept_blocks();

  std::int32_t index_;
  cudaMemPool_t scratch_pool_ = nullptr;
  std::mutex mutex_;
  std::multimap<std::size_t, void*> kept_blocks_;
  std::int64_t queue_count_ = 0;
};

}  // namespace shardsim
