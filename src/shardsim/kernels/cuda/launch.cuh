#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "shardsim/device/tensor.h"
#include "shardsim/kernels/cuda/span.cuh"

namespace shardsim::SHARDSIM_GPU {

template <typename T>
[[nodiscard]] Span<T> span_of(const Tensor<T>& tensor) {
  return {tensor.span().data(), tensor.size()};
}

/// How a kernel refuses its input. It reports a key, such as the place of a bad id, and goes on
/// without using that input. The least key is kept, so the error does not depend on timing.
struct FirstFault {
  Span<std::uint64_t> least_key;

  /// Requires a key that is not negative.
  __device__ void report(std::int64_t key) const {
    least_key.atomic_min(0, static_cast<std::uint64_t>(key));
  }
};

/// The host's side of one piece of work. Only `wait`, `read` and `first` wait for the GPU.
class Launcher {
 public:
  static constexpr int kBlockThreads = 256;

  explicit Launcher(GpuQueue& queue) : queue_(&queue) {}

  [[nodiscard]] GpuQueue& queue() const { return *queue_; }

  /// Blocks of `threads`, for a kernel that strides over `block_items(count)`.
  [[nodiscard]] Grid blocks_for(std::int64_t count, int threads) const {
    return {std::min(count, queue_->filling_block_count()), threads};
  }
  /// Whole warps, for a kernel that strides over `count` items with `threads_per_item` on each.
  [[nodiscard]] Grid grid_for(std::int64_t count, int threads_per_item = 1) const {
    const std::int64_t warps = (count * threads_per_item + kWarpSize - 1) / kWarpSize;
    const std::int64_t per_block = std::clamp<std::int64_t>(warps, 1, kBlockThreads / kWarpSize);
    return blocks_for((warps + per_block - 1) / per_block, static_cast<int>(per_block) * kWarpSize);
  }

  /// Does nothing for a grid without blocks, which CUDA would refuse.
  template <typename... Parameters>
  void launch(const char* name, void (*kernel)(Parameters...), Grid grid,
              std::type_identity_t<Parameters>... arguments) {
    static_assert((std::is_trivially_copyable_v<Parameters> && ...));
    static_assert((sizeof(Parameters) + ... + 0) <= 4000, "CUDA takes 4 KiB, padding included");
    require_legal_grid(name, grid);
    if (grid.blocks == 0 || grid.rows == 0) return;
    backend::start_kernel(*queue_, name, kernel, grid, arguments...);
  }

  /// Unset memory for the rest of this work.
  template <typename T>
  [[nodiscard]] Span<T> scratch(std::int64_t count) {
    SHARDSIM_ASSERT(count >= 0);
    return {reinterpret_cast<T*>(queue_->scratch(count * sizeof(T))), count};
  }
  /// A copy in scratch memory.
  template <typename T>
  [[nodiscard]] Span<const T> upload(const std::vector<T>& values) {
    static_assert(std::is_trivially_copyable_v<T>);
    const Span<T> copy = scratch<T>(count_of(values));
    queue_->upload(copy.data(), values.data(), values.size() * sizeof(T));
    return copy;
  }
  template <typename T>
  void fill_bytes(Span<T> values, std::uint8_t byte) {
    queue_->fill(values.data(), byte, values.size() * sizeof(T));
  }
  template <typename T>
  void copy(Span<T> to, std::type_identity_t<Span<const T>> from) {
    require_size("the target of a copy", to.size(), from.size());
    queue_->copy(to.data(), from.data(), from.size() * sizeof(T));
  }

  /// A stable sort by the lowest `key_bits` of the keys. No output may overlap an input.
  void sort_pairs(Span<const std::uint64_t> keys, Span<std::uint64_t> sorted_keys,
                  Span<const std::int64_t> values, Span<std::int64_t> sorted_values,
                  int key_bits = 64) {
    SHARDSIM_ASSERT(0 <= key_bits && key_bits <= 64);
    for (const std::int64_t size : {sorted_keys.size(), values.size(), sorted_values.size()}) {
      require_size("an operand of a sort", size, keys.size());
    }
    if (!keys.empty()) radix_sort(keys, sorted_keys, values, sorted_values, key_bits);
  }
  /// sums[i] is the sum of the values before i. The two may be the same array.
  void exclusive_sum(Span<const std::int64_t> values, Span<std::int64_t> sums) {
    require_size("the sums of a scan", sums.size(), values.size());
    if (!values.empty()) scan(values, sums);
  }

  /// After this, and until the next command, the host may touch the work's memory.
  void wait() { queue_->drain(); }
  template <typename T>
  [[nodiscard]] std::vector<std::remove_const_t<T>> read(Span<T> values) {
    std::vector<std::remove_const_t<T>> copy(values.size());
    queue_->download(copy.data(), values.data(), copy.size() * sizeof(T));
    return copy;
  }
  template <typename T>
  [[nodiscard]] std::remove_const_t<T> read(Span<T> values, std::int64_t i) {
    require_within("a value read back", {i, i + 1}, values.size());
    return read(values.part(i, 1))[0];
  }

  [[nodiscard]] FirstFault watch() {
    const FirstFault fault{scratch<std::uint64_t>(1)};
    fill_bytes(fault.least_key, 0xFF);
    return fault;
  }
  /// The least key that the kernels so far have reported, if any.
  [[nodiscard]] std::optional<std::int64_t> first(FirstFault fault) {
    const auto key = static_cast<std::int64_t>(read(fault.least_key, 0));
    if (key < 0) return std::nullopt;
    return key;
  }

 private:
  // CUB's, in primitives_vendor.cu.
  void radix_sort(Span<const std::uint64_t> keys, Span<std::uint64_t> sorted_keys,
                  Span<const std::int64_t> values, Span<std::int64_t> sorted_values, int key_bits);
  void scan(Span<const std::int64_t> values, Span<std::int64_t> sums);

  GpuQueue* queue_;
};

/// Enqueues `work`, whose `body(Launcher&)` is called when the stream gets to it. What the body
/// throws stops the stream, and what it has captured is kept until its commands are done.
template <typename Body>
void enqueue(Stream& stream, Work work, Body body) {
  work.launch = [body = std::move(body)](GpuQueue& queue) mutable {
    Launcher launcher(queue);
    body(launcher);
  };
  stream.enqueue(std::move(work));
}

}  // namespace shardsim::SHARDSIM_GPU
