#pragma once

#include <cstdint>
#include <memory>

#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/row_memory.h"

namespace shardsim::SHARDSIM_GPU {

/// Device memory that outlives a piece of work. It starts unset, and must not be dropped while a
/// command that uses it is under way.
template <typename T>
class LastingArray {
 public:
  LastingArray() = default;
  LastingArray(std::int64_t size, const std::shared_ptr<Gpu>& memory)
      : memory_(static_cast<std::size_t>(size) * sizeof(T), memory), size_(size) {}

  [[nodiscard]] Span<T> span() const { return {reinterpret_cast<T*>(memory_.data()), size_}; }

  /// The first `size` values. To make room for them it keeps the first `kept`, and waits for the
  /// GPU.
  Span<T> at_least(Launcher& gpu, const std::shared_ptr<Gpu>& memory, std::int64_t size,
                   std::int64_t kept = 0) {
    if (size > size_) {
      LastingArray larger(std::max(size, size_ + size_ / 2), memory);
      if (kept > 0) gpu.copy(larger.span().part(0, kept), span().part(0, kept));
      gpu.wait();
      *this = std::move(larger);
    }
    return span().part(0, size);
  }

 private:
  RowMemory memory_;
  std::int64_t size_ = 0;
};

}  // namespace shardsim::SHARDSIM_GPU
