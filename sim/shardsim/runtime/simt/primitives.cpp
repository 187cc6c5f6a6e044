// Host substitutes for the calls to CUB in kernels/cuda/primitives_vendor.cu.

// clang-format off
#include "shardsim/runtime/simt/prelude.h"
#include "shardsim/kernels/cuda/launch.cuh"
// clang-format on

#include <numeric>

#include "shardsim/runtime/simt/emulated_gpu.h"

namespace shardsim::on_emulator {
namespace {

template <typename A, typename B>
bool spans_overlap(Span<A> a, Span<B> b) {
  const std::less<const void*> less;
  return less(a.data(), b.data() + b.size()) && less(b.data(), a.data() + a.size());
}

template <typename T>
void write_back(GpuQueue& queue, Span<T> to, const std::vector<T>& values) {
  queue.upload(to.data(), values.data(), values.size() * sizeof(T));
}

}  // namespace

void Launcher::radix_sort(Span<const std::uint64_t> keys, Span<std::uint64_t> sorted_keys,
                          Span<const std::int64_t> values, Span<std::int64_t> sorted_values,
                          int key_bits) {
  if (spans_overlap(sorted_keys, keys) || spans_overlap(sorted_keys, values) ||
      spans_overlap(sorted_values, keys) || spans_overlap(sorted_values, values) ||
      spans_overlap(sorted_keys, sorted_values)) {
    throw sim::KernelFault("an output of a sort overlaps another operand");
  }
  const std::vector<std::uint64_t> old_keys = read(keys);
  const std::vector<std::int64_t> old_values = read(values);
  const std::uint64_t mask = key_bits == 0 ? 0 : UINT64_MAX >> (64 - key_bits);
  std::vector<std::size_t> order(old_keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return old_keys[i] & mask; });
  std::vector<std::uint64_t> new_keys(order.size());
  std::vector<std::int64_t> new_values(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) {
    new_keys[i] = old_keys[order[i]];
    new_values[i] = old_values[order[i]];
  }
  write_back(*queue_, sorted_keys, new_keys);
  write_back(*queue_, sorted_values, new_values);
}

void Launcher::scan(Span<const std::int64_t> values, Span<std::int64_t> sums) {
  if (values.data() != sums.data() && spans_overlap(values, sums)) {
    throw sim::KernelFault("the sums of a scan overlap a part of its values");
  }
  std::vector<std::int64_t> result = read(values);
  // Unsigned, because the last value is often left unset.
  std::uint64_t sum = 0;
  for (std::int64_t& value : result) sum += std::exchange(value, static_cast<std::int64_t>(sum));
  write_back(*queue_, sums, result);
}

}  // namespace shardsim::on_emulator
