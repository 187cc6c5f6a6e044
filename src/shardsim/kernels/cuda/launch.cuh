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

/// How a kernel refuses its input while the host waits. It reports a key, such as the place of a
/// bad id, and goes on without using that input. The least key is kept, so the error does not
/// depend on timing.
struct FirstFault {
  Span<std::uint64_t> least_key;

  /// Requires a key that is not negative.
  __device__ void report(std::int64_t key) const {
    least_key.atomic_min(0, static_cast<std::uint64_t>(key));
  }
};

/// How a kernel refuses operands that only a bug can have made, without the host's waiting. The
/// error comes out of the host's next wait, and kernels that change a model do nothing from then
/// on.
struct LateFault {
  GpuFaultSlot slot;
  void (*refuse)(const GpuFault&) = nullptr;

  [[nodiscard]] __device__ __forceinline__ bool is_raised() const {
    return Span(slot.is_taken, 1).load(0) != 0;
  }
  template <typename... Numbers>
  __device__ __forceinline__ void report(const char* subject, Numbers... numbers) const {
    if (Span(slot.is_taken, 1).atomic_compare_exchange(0, 0, 1) != 0) return;
    slot.fault->subject = subject;
    [[maybe_unused]] std::int64_t* next = slot.fault->numbers;
    ((*next++ = numbers), ...);
    backend::publish(&slot.fault->refuse, refuse);
  }
};

/// Sorted keys, which go on with `no_key` at their end.
struct SortedKeys {
  Span<const std::uint64_t> keys;
  std::int64_t no_key;

  [[nodiscard]] __device__ std::int64_t at(std::int64_t i) const {
    return i < keys.size() ? static_cast<std::int64_t>(keys.load(i)) : no_key;
  }
  [[nodiscard]] __device__ bool changes_at(std::int64_t i) const {
    return i == 0 || at(i) != at(i - 1);
  }
  /// 1 where a key other than `no_key` first occurs, and otherwise 0.
  __device__ std::int64_t operator()(std::int64_t i) const {
    return changes_at(i) && at(i) != no_key ? 1 : 0;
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
  /// The same for descriptions that seldom change, which are then not uploaded again.
  template <typename T>
  [[nodiscard]] Span<const T> constant(std::vector<T> values) {
    static_assert(std::is_trivially_copyable_v<T>);
    // They are told apart by their bytes, so stray ones would cost an upload.
#if __has_builtin(__builtin_clear_padding)
    for (T& value : values) __builtin_clear_padding(&value);
#endif
    const auto* const bytes = reinterpret_cast<const char*>(values.data());
    return {reinterpret_cast<const T*>(queue_->constant({bytes, values.size() * sizeof(T)})),
            count_of(values)};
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

  /// counts[i] is the number of distinct keys before i, for each key and for the end.
  void count_distinct(SortedKeys keys, Span<std::int64_t> counts);

  void wait() {
    queue_->drain();
    queue_->throw_any_fault();
  }
  template <typename T>
  [[nodiscard]] std::vector<std::remove_const_t<T>> read(Span<T> values) {
    std::vector<std::remove_const_t<T>> copy(values.size());
    queue_->download(copy.data(), values.data(), copy.size() * sizeof(T));
    queue_->throw_any_fault();
    return copy;
  }
  template <typename T>
  [[nodiscard]] std::remove_const_t<T> read(Span<T> values, std::int64_t i) {
    require_within("a value read back", {i, i + 1}, values.size());
    return read(values.part(i, 1))[0];
  }

  [[nodiscard]] LateFault watch_later(void (*refuse)(const GpuFault&) = nullptr) const {
    return {queue_->fault_slot(), refuse};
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
