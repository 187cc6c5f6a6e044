#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "shardsim/core/half.h"
#include "shardsim/kernels/exchange_kernel.h"

// What the ExchangeKernel of every device shares.
namespace shardsim {

/// What the call reads and writes. An index of the wrong length is a ShapeError.
[[nodiscard]] Work declare_moves(const Tensor<float>& from, const Tensor<float>& to,
                                 const std::vector<VectorMove>& moves);
[[nodiscard]] Work declare_divisions(const Tensor<float>& vectors,
                                     const std::vector<MeanDivision>& divisions);

[[nodiscard]] constexpr std::uint16_t encode(Codec codec, float value) {
  const bool fp16 = codec.precision == Precision::Fp16;
  const float largest = fp16 ? float{kMaxFp16} : float{kMaxBf16};
  const float finite = std::clamp(value * codec.loss_scale, -largest, largest);
  return fp16 ? to_fp16(finite) : to_bf16(finite);
}

[[nodiscard]] constexpr float decode(Codec codec, std::uint16_t half) {
  return (codec.precision == Precision::Fp16 ? from_fp16(half) : from_bf16(half)) /
         codec.loss_scale;
}

}  // namespace shardsim
