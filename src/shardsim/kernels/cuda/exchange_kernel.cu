#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/lookup/quad.cuh"
#include "shardsim/kernels/cuda/vector_moves.cuh"
#include "shardsim/kernels/exchange_work.h"

namespace shardsim::SHARDSIM_GPU::vector_moves {
namespace {

using namespace quads;

__global__ void fill_floats(Span<float> values, float value) {
  for (const std::int64_t quad : thread_items(units_covering(values.size(), kQuad))) {
    store_quad(values, quad * kQuad, columns_within(values.size(), quad * kQuad),
               each([&](int /*i*/) { return value; }));
  }
}

__device__ __forceinline__ std::uint16_t converted(Codec codec, float value) {
  return encode(codec, value);
}
__device__ __forceinline__ float converted(Codec codec, std::uint16_t half) {
  return decode(codec, half);
}

template <typename From, typename To>
__global__ void convert_values(Codec codec, Span<const From> from, Span<To> to) {
  for (const std::int64_t quad : thread_items(units_covering(from.size(), kQuad))) {
    const int count = columns_within(from.size(), quad * kQuad);
    const Pack<From, kQuad> values = load_quad(from, quad * kQuad, count);
    Pack<To, kQuad> results;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) results[i] = converted(codec, values[i]);
    store_quad(to, quad * kQuad, count, results);
  }
}

template <typename From, typename To>
void enqueue_codec(Stream& stream, const char* label, Codec codec, const Tensor<From>& from,
                   const Tensor<To>& to) {
  require_size(label, to.size(), from.size());
  enqueue(stream, {.label = label, .reads = {from.region()}, .writes = {to.region()}},
          [codec, source = span_of(from), target = span_of(to)](Launcher& gpu) {
            gpu.launch("convert_values", convert_values<From, To>,
                       gpu.grid_for(units_covering(source.size(), kQuad)), codec, source, target);
          });
}

class GpuExchangeKernel final : public ExchangeKernel {
 public:
  void fill(Stream& stream, const Tensor<float>& values, float value) const override {
    enqueue(stream, {.label = "fill", .writes = {values.region()}},
            [target = span_of(values), value](Launcher& gpu) {
              gpu.launch("fill_floats", fill_floats,
                         gpu.grid_for(units_covering(target.size(), kQuad)), target, value);
            });
  }

  void move_vectors(Stream& stream, const Tensor<float>& from, const Tensor<float>& to,
                    const std::vector<VectorMove>& moves) const override {
    if (!moves.empty()) enqueue_moves(stream, declare_moves(from, to, moves), from, to, moves, {});
  }

  void divide_by_lengths(Stream& stream, const Tensor<float>& vectors,
                         const std::vector<MeanDivision>& divisions) const override {
    if (divisions.empty()) return;
    std::vector<VectorMove> moves;
    moves.reserve(divisions.size());
    for (const MeanDivision& mean : divisions) {
      const VectorPlaces places{mean.offset, mean.stride};
      moves.push_back({mean.count, mean.width, places, places});
    }
    enqueue_moves(stream, declare_divisions(vectors, divisions), vectors, vectors, moves,
                  divisions);
  }

  void narrow(Stream& stream, Codec codec, const Tensor<float>& from,
              const Tensor<std::uint16_t>& to) const override {
    enqueue_codec(stream, "narrow", codec, from, to);
  }

  void widen(Stream& stream, Codec codec, const Tensor<std::uint16_t>& from,
             const Tensor<float>& to) const override {
    enqueue_codec(stream, "widen", codec, from, to);
  }
};

}  // namespace
}  // namespace shardsim::SHARDSIM_GPU::vector_moves

std::shared_ptr<const shardsim::ExchangeKernel> shardsim::SHARDSIM_GPU::make_exchange_kernel() {
  return std::make_shared<vector_moves::GpuExchangeKernel>();
}
