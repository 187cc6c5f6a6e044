#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "shardsim/device/gpu.h"

namespace shardsim {

/// What the queues of one CUDA GPU share. Making events and pinned memory is slow, and freeing the
/// latter waits for the whole GPU, so both are pooled. Every member is thread-safe.
class CudaCard : public std::enable_shared_from_this<CudaCard> {
 public:
  explicit CudaCard(std::int32_t index) : index_(index) {}
  CudaCard(const CudaCard&) = delete;
  CudaCard& operator=(const CudaCard&) = delete;
  ~CudaCard();

  /// Needed before any call of CUDA's, which would otherwise open a context on the first GPU.
  void make_current() const;
  /// The same for destructors, which leave a failure to the next call that can throw.
  void try_to_make_current() const noexcept;

  /// Makes the two below, which are valid from then on. `stream` is waited for the first time.
  void prepare(cudaStream_t stream);
  [[nodiscard]] cudaMemPool_t scratch_pool() const { return scratch_pool_; }
  [[nodiscard]] GpuFaultSlot fault_slot() const { return fault_slot_; }

  /// It goes back to the pool with its last reference, so keep one while a command uses it.
  [[nodiscard]] std::shared_ptr<std::byte[]> take_pinned(std::size_t size_bytes);
  [[nodiscard]] cudaEvent_t take_event();
  void give_back(cudaEvent_t event);

 private:
  std::int32_t index_;
  std::mutex mutex_;
  cudaMemPool_t scratch_pool_ = nullptr;
  GpuFaultSlot fault_slot_;
  std::map<std::size_t, std::vector<std::byte*>> idle_pinned_;  ///< By capacity.
  std::vector<cudaEvent_t> idle_events_;
};

[[nodiscard]] std::unique_ptr<GpuQueue> make_cuda_queue(std::shared_ptr<CudaCard> card,
                                                        std::int64_t filling_block_count);

}  // namespace shardsim
