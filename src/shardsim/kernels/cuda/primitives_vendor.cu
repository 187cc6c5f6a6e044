// The only file that includes CUB, which is slow to compile. Each of its algorithms is called
// twice: without memory, to learn how much it needs, and then to run.

#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "shardsim/kernels/cuda/launch.cuh"

namespace shardsim::on_cuda {
namespace {

template <typename Algorithm>
void run_cub(GpuQueue& queue, const char* name, Algorithm algorithm) {
  const auto stream = static_cast<cudaStream_t>(queue.native());
  std::size_t size_bytes = 0;
  require_cuda(algorithm(nullptr, size_bytes, stream), name);
  // Null would ask for the size again.
  void* const memory = queue.scratch(std::max<std::size_t>(size_bytes, 1));
  require_cuda(algorithm(memory, size_bytes, stream), name);
}

}  // namespace

void Launcher::radix_sort(Span<const std::uint64_t> keys, Span<std::uint64_t> sorted_keys,
                          Span<const std::int64_t> values, Span<std::int64_t> sorted_values,
                          int key_bits) {
  run_cub(*queue_, "CUB's sort", [&](void* memory, std::size_t& size_bytes, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(memory, size_bytes, keys.data(), sorted_keys.data(),
                                           values.data(), sorted_values.data(), keys.size(), 0,
                                           key_bits, stream);
  });
}

void Launcher::scan(Span<const std::int64_t> values, Span<std::int64_t> sums) {
  run_cub(*queue_, "CUB's scan", [&](void* memory, std::size_t& size_bytes, cudaStream_t stream) {
    return cub::DeviceScan::ExclusiveSum(memory, size_bytes, values.data(), sums.data(),
                                         values.size(), stream);
  });
}

void Launcher::count_distinct(SortedKeys keys, Span<std::int64_t> counts) {
  using Places = thrust::counting_iterator<std::int64_t>;
  // The result's type is given, since the host may not ask a device function for it.
  const thrust::transform_iterator<SortedKeys, Places, std::int64_t, std::int64_t> firsts(Places(0),
                                                                                          keys);
  run_cub(*queue_, "CUB's scan", [&](void* memory, std::size_t& size_bytes, cudaStream_t stream) {
    return cub::DeviceScan::ExclusiveSum(memory, size_bytes, firsts, counts.data(), counts.size(),
                                         stream);
  });
}

}  // namespace shardsim::on_cuda
