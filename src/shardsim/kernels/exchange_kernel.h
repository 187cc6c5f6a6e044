#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/half.h"
#include "shardsim/device/tensor.h"

namespace shardsim {

/// Where vectors lie in a tensor: vector i starts at offset + stride × i or, given an index, at
/// offset + stride × index[i].
struct VectorPlaces {
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  Tensor<std::int64_t> index;
};

struct VectorMove {
  std::int64_t count = 0;
  std::int64_t width = 0;
  VectorPlaces from;
  VectorPlaces to;
  bool add = false;  ///< Add to what is there instead of replacing it.
  float clamp = 0;   ///< If positive, what is read is first limited to ± this.
};

/// Vectors that are each divided by the length of their bag, or by 1 if it is empty.
struct MeanDivision {
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  Tensor<std::int32_t> lengths;
  Tensor<std::int64_t> bag_of_vector;  ///< If empty, vector i is of bag i.
  std::int64_t max_length = std::numeric_limits<std::int64_t>::max();
};

/// A 16-bit form for floats on the wire.
struct Codec {
  Precision precision = Precision::Fp32;
  float loss_scale = 1;
};

/// The kernels around output distribution and its backward. A vector outside its tensor is a
/// ShapeError.
class ExchangeKernel {
 public:
  virtual ~ExchangeKernel() = default;

  virtual void fill(Stream& stream, const Tensor<float>& values, float value) const = 0;
  /// Makes the moves one after another. `from` may be `to`, if no move reads what any of them
  /// writes. One move's targets do not overlap, except that an index may name one twice.
  virtual void move_vectors(Stream& stream, const Tensor<float>& from, const Tensor<float>& to,
                            const std::vector<VectorMove>& moves) const = 0;
  virtual void divide_by_lengths(Stream& stream, const Tensor<float>& vectors,
                                 const std::vector<MeanDivision>& divisions) const = 0;
  virtual void narrow(Stream& stream, Codec codec, const Tensor<float>& from,
                      const Tensor<std::uint16_t>& to) const = 0;
  virtual void widen(Stream& stream, Codec codec, const Tensor<std::uint16_t>& from,
                     const Tensor<float>& to) const = 0;
};

[[nodiscard]] std::shared_ptr<const ExchangeKernel> make_cpu_exchange_kernel();

// What the ExchangeKernel of every device shares.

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
