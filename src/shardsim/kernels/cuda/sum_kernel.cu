#include "shardsim/core/half.h"
#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/gpu_sum.h"

namespace shardsim::SHARDSIM_GPU {
namespace {

template <ElementType Type, typename T>
__global__ void add_terms(Span<T> sums, Span<const T> terms) {
  for (const std::int64_t i : thread_items(sums.size())) {
    const T sum = sums.load(i);
    const T term = terms.load(i);
    if constexpr (Type == ElementType::Fp16) {
      sums.store(i, to_fp16(from_fp16(sum) + from_fp16(term)));
    } else if constexpr (Type == ElementType::Bf16) {
      sums.store(i, to_bf16(from_bf16(sum) + from_bf16(term)));
    } else {
      sums.store(i, static_cast<T>(sum + term));
    }
  }
}

template <ElementType Type, typename T>
void launch_add_terms(GpuQueue& queue, std::byte* sums, const std::byte* terms,
                      std::size_t size_bytes) {
  const auto count = static_cast<std::int64_t>(size_bytes / sizeof(T));
  Launcher gpu(queue);
  gpu.launch("add_terms", add_terms<Type, T>, gpu.grid_for(count),
             Span<T>(reinterpret_cast<T*>(sums), count),
             Span<const T>(reinterpret_cast<const T*>(terms), count));
}

void add_on_gpu(GpuQueue& queue, ElementType type, std::byte* sums, const std::byte* terms,
                std::size_t size_bytes) {
  using enum ElementType;
  switch (type) {
    case Byte:
      return launch_add_terms<Byte, std::uint8_t>(queue, sums, terms, size_bytes);
    case Int32:
      return launch_add_terms<Int32, std::uint32_t>(queue, sums, terms, size_bytes);
    case Int64:
      return launch_add_terms<Int64, std::uint64_t>(queue, sums, terms, size_bytes);
    case Fp16:
      return launch_add_terms<Fp16, std::uint16_t>(queue, sums, terms, size_bytes);
    case Bf16:
      return launch_add_terms<Bf16, std::uint16_t>(queue, sums, terms, size_bytes);
    case Fp32:
      return launch_add_terms<Fp32, float>(queue, sums, terms, size_bytes);
    case Fp64:
      return launch_add_terms<Fp64, double>(queue, sums, terms, size_bytes);
  }
}

}  // namespace

GpuAdder adder() { return add_on_gpu; }

}  // namespace shardsim::SHARDSIM_GPU

#ifdef __CUDACC__
shardsim::GpuAdder shardsim::cuda_adder() { return on_cuda::adder(); }
#endif
