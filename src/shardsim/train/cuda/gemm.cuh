#pragma once

#include <cstdint>
#include <memory>

#include "shardsim/kernels/cuda/launch.cuh"

namespace shardsim::SHARDSIM_GPU {

/// Column-major matrices, as cuBLAS takes them.
struct GemmOperand {
  Span<const float> values;
  std::int64_t leading_size = 0;  ///< From one stored column to the next.
  std::int64_t batch_stride = 0;
  bool is_transposed = false;
};

/// c += op(a) × op(b) in fp32, `batch_count` times. op(a) is m × k, op(b) is k × n, and the c lie
/// end to end.
struct GemmCall {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  GemmOperand a;
  GemmOperand b;
  Span<float> c;
  std::int64_t batch_count = 1;
};

/// A cuBLAS handle, for one stream. The library is opened on first use, so that the program starts
/// without it.
class Gemm {
 public:
  /// Throws EnvironmentError if cuBLAS is not installed.
  Gemm();

  /// Requires sizes that are all positive.
  void add(GpuQueue& queue, const GemmCall& call);

 private:
  std::shared_ptr<void> handle_;
};

}  // namespace shardsim::SHARDSIM_GPU
