#include "shardsim/kernels/exchange_kernel.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>

namespace shardsim {
namespace {

struct PlacedVectors {
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  std::span<const std::int64_t> index;

  [[nodiscard]] std::int64_t begin_of(std::int64_t vector) const {
    return offset + stride * (index.empty() ? vector : index[vector]);
  }

  [[nodiscard]] float* at(std::span<float> tensor, std::int64_t vector, std::int64_t width) const {
    const std::int64_t begin = begin_of(vector);
    if (begin < 0 || width < 0 || begin > count_of(tensor) - width) [[unlikely]] {
      require_within("operand", {begin, begin + width}, count_of(tensor));
    }
    return tensor.data() + begin;
  }
};

struct PlacedMove {
  std::int64_t count = 0;
  std::int64_t width = 0;
  PlacedVectors from;
  PlacedVectors to;
  bool add = false;
  float clamp = 0;
};

PlacedVectors placed_vectors(const VectorPlaces& places) {
  return {places.offset, places.stride, places.index.span()};
}

constexpr std::int64_t kLineFloats = 16;

/// Sets each of `target` to `combine(target, source)`. Whole cache lines go through arrays of a
/// fixed size, which any compiler turns into vectors. Requires that the two are the same or apart.
template <typename Combine>
void combine_vector(float* target, const float* source, std::int64_t width, Combine combine) {
  constexpr std::int64_t kLanes = 4;
  std::int64_t first = 0;
  for (; first + kLineFloats <= width; first += kLineFloats) {
#pragma GCC unroll 4
    for (std::int64_t part = 0; part < kLineFloats; part += kLanes) {
      std::array<float, kLanes> values;
      for (std::int64_t i = 0; i < kLanes; ++i) {
        values[i] = combine(target[first + part + i], source[first + part + i]);
      }
      std::memcpy(target + first + part, values.data(), sizeof values);
    }
  }
  for (; first < width; ++first) target[first] = combine(target[first], source[first]);
}

/// One side of a move is nearly always a column block of a wide matrix, whose rows are too far
/// apart for the processor to see them coming.
template <typename Combine>
void move_apart(const PlacedMove& move, std::span<float> from, std::span<float> to,
                Combine combine) {
  constexpr std::int64_t kFloatsAhead = 512;
  const std::int64_t width = move.width;
  const std::int64_t lead = std::max<std::int64_t>(kFloatsAhead / std::max(width, kLineFloats), 1);
  const std::int64_t fetched = std::min(width, kFloatsAhead);
  for (std::int64_t vector = 0; vector < move.count; ++vector) {
    if (vector + lead < move.count) {
      const float* const next_source = move.from.at(from, vector + lead, width);
      const float* const next_target = move.to.at(to, vector + lead, width);
      for (std::int64_t i = 0; i < fetched; i += kLineFloats) {
        __builtin_prefetch(next_source + i);
        __builtin_prefetch(next_target + i);
      }
    }
    const float* const source = move.from.at(from, vector, width);
    combine_vector(move.to.at(to, vector, width), source, width, combine);
  }
}

void run_move(const PlacedMove& move, std::span<float> from, std::span<float> to) {
  if (move.clamp > 0) {
    move_apart(move, from, to, [limit = move.clamp, add = move.add](float old, float value) {
      const float clamped = std::clamp(value, -limit, limit);
      return add ? old + clamped : clamped;
    });
  } else if (move.add) {
    move_apart(move, from, to, std::plus());
  } else {
    move_apart(move, from, to, [](float /*old*/, float value) { return value; });
  }
}

struct PlacedDivision {
  std::int64_t count = 0;
  std::int64_t width = 0;
  PlacedVectors vectors;
  std::span<const std::int32_t> lengths;
  std::span<const std::int64_t> bag_of_vector;
  std::int64_t max_length = 0;
};

void run_division(const PlacedDivision& division, std::span<float> tensor) {
  for (std::int64_t vector = 0; vector < division.count; ++vector) {
    const std::int64_t bag =
        division.bag_of_vector.empty() ? vector : division.bag_of_vector[vector];
    const std::int64_t length = part_of(division.lengths, {bag, bag + 1}).front();
    const auto divisor =
        static_cast<float>(std::clamp<std::int64_t>(length, 1, division.max_length));
    float* const values = division.vectors.at(tensor, vector, division.width);
    combine_vector(values, values, division.width,
                   [divisor](float value, float /*same*/) { return value / divisor; });
  }
}

template <typename From, typename To, typename Convert>
void enqueue_conversion(Stream& stream, const char* label, const Tensor<From>& from,
                        const Tensor<To>& to, Convert convert) {
  require_size(label, to.size(), from.size());
  stream.enqueue({.label = label,
                  .reads = {from.region()},
                  .writes = {to.region()},
                  .run = [convert, source = from.span(), target = to.span()] {
                    std::ranges::transform(source, target.begin(), convert);
                  }});
}

class CpuExchangeKernel final : public ExchangeKernel {
 public:
  void fill(Stream& stream, const Tensor<float>& values, float value) const override {
    stream.enqueue(
        {.label = "fill", .writes = {values.region()}, .run = [value, target = values.span()] {
           if (std::bit_cast<std::uint32_t>(value) == 0 && !target.empty()) {
             std::memset(target.data(), 0, target.size_bytes());
           } else {
             std::ranges::fill(target, value);
           }
         }});
  }

  void move_vectors(Stream& stream, const Tensor<float>& from, const Tensor<float>& to,
                    const std::vector<VectorMove>& moves) const override {
    if (moves.empty()) return;
    Work work = declare_moves(from, to, moves);
    std::vector<PlacedMove> placed;
    placed.reserve(moves.size());
    for (const VectorMove& move : moves) {
      placed.push_back({move.count, move.width, placed_vectors(move.from), placed_vectors(move.to),
                        move.add, move.clamp});
    }
    work.run = [placed = std::move(placed), source = from.span(), target = to.span()] {
      for (const PlacedMove& move : placed) run_move(move, source, target);
    };
    stream.enqueue(std::move(work));
  }

  void divide_by_lengths(Stream& stream, const Tensor<float>& vectors,
                         const std::vector<MeanDivision>& divisions) const override {
    if (divisions.empty()) return;
    Work work = declare_divisions(vectors, divisions);
    std::vector<PlacedDivision> placed;
    placed.reserve(divisions.size());
    for (const MeanDivision& mean : divisions) {
      placed.push_back({mean.count, mean.width, PlacedVectors{mean.offset, mean.stride},
                        mean.lengths.span(), mean.bag_of_vector.span(), mean.max_length});
    }
    work.run = [placed = std::move(placed), tensor = vectors.span()] {
      for (const PlacedDivision& division : placed) run_division(division, tensor);
    };
    stream.enqueue(std::move(work));
  }

  void narrow(Stream& stream, Codec codec, const Tensor<float>& from,
              const Tensor<std::uint16_t>& to) const override {
    enqueue_conversion(stream, "narrow", from, to,
                       [codec](float value) { return encode(codec, value); });
  }

  void widen(Stream& stream, Codec codec, const Tensor<std::uint16_t>& from,
             const Tensor<float>& to) const override {
    enqueue_conversion(stream, "widen", from, to,
                       [codec](std::uint16_t half) { return decode(codec, half); });
  }
};

}  // namespace

std::shared_ptr<const ExchangeKernel> make_cpu_exchange_kernel() {
  return std::make_shared<CpuExchangeKernel>();
}

}  // namespace shardsim
