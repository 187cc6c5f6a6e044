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

/// A library's call is one command. Here it is a kernel of one thread, whose accesses are checked.
void run_alone(GpuQueue& queue, const char* name, const std::function<void()>& body) {
  backend::run_kernel(queue, name, {1, 1}, body);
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
  const std::uint64_t mask = key_bits == 0 ? 0 : UINT64_MAX >> (64 - key_bits);
  run_alone(*queue_, "sort", [=] {
    std::vector<std::int64_t> order(keys.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::int64_t i) { return keys.load(i) & mask; });
    for (std::int64_t i = 0; i < keys.size(); ++i) {
      sorted_keys.store(i, keys.load(order[i]));
      sorted_values.store(i, values.load(order[i]));
    }
  });
}

void Launcher::scan(Span<const std::int64_t> values, Span<std::int64_t> sums) {
  if (values.data() != sums.data() && spans_overlap(values, sums)) {
    throw sim::KernelFault("the sums of a scan overlap a part of its values");
  }
  run_alone(*queue_, "scan", [=] {
    // Unsigned, because the last value is often left unset.
    std::uint64_t sum = 0;
    for (std::int64_t i = 0; i < values.size(); ++i) {
      sums.store(i, static_cast<std::int64_t>(std::exchange(sum, sum + values.load(i))));
    }
  });
}

void Launcher::count_distinct(SortedKeys keys, Span<std::int64_t> counts) {
  run_alone(*queue_, "scan", [=] {
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < counts.size(); ++i) {
      counts.store(i, std::exchange(count, count + keys(i)));
    }
  });
}

}  // namespace shardsim::on_emulator
