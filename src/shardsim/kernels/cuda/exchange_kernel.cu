#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/cuda/lookup/quad.cuh"
#include "shardsim/kernels/exchange_kernel.h"
#include "shardsim/kernels/move_waves.h"

namespace shardsim::SHARDSIM_GPU::vector_moves {
namespace {

// Each wave of moves is one launch, with a lane for each quad. An index may name a target twice, so
// indexed targets are sorted first, and the lane of the first of equals takes them all in order.

using namespace quads;

constexpr int kQuadsPerLane = 4;
constexpr int kQuadsPerWarp = kQuadsPerLane * kWarpSize;

struct Places {
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  Span<const std::int64_t> index;

  [[nodiscard]] __device__ std::int64_t position_of(std::int64_t vector) const {
    return index.empty() ? vector : index.load(vector);
  }
  [[nodiscard]] __device__ std::int64_t start_of(std::int64_t vector) const {
    return offset + stride * position_of(vector);
  }
  /// Reports a vector that does not.
  [[nodiscard]] __device__ bool fits(std::int64_t vector, std::int64_t width, std::int64_t size,
                                     LateFault fault) const {
    if (index.empty() || vector_fits(offset, stride, index.load(vector), width, size)) return true;
    fault.report(nullptr, offset, stride, index.load(vector), width, size);
    return false;
  }
};

struct PlacedMove {
  std::int64_t count = 0;
  std::int64_t width = 0;
  Places from;
  Places to;
  Places bags;                       ///< In `lengths`.
  Span<const std::int32_t> lengths;  ///< Empty unless it divides.
  std::int64_t max_length = 0;
  // What the moves before it have of these.
  std::int64_t first_warp = 0;
  std::int64_t first_indexed = 0;  ///< Vectors of moves with any index.
  std::int64_t first_target = 0;   ///< Vectors of moves with an index of targets.
  std::int64_t first_key = 0;      ///< A target's key is this and its start.
  float clamp = 0;
  bool add = false;

  [[nodiscard]] __device__ __forceinline__ Quad shaped(std::int64_t vector, Quad quad) const {
    const float limit = clamp;
    if (limit > 0) quad = each([&](int i) { return std::clamp(quad[i], -limit, limit); });
    if (lengths.empty()) return quad;
    const std::int64_t length = lengths.load(bags.position_of(vector));
    // std::clamp would choose between references to memory, and so need a stack.
    return quad / static_cast<float>(length < 1 ? 1 : length > max_length ? max_length : length);
  }
};

/// After the moves comes an empty one, whose starts are the totals.
struct MoveLaunch {
  Span<const float> from;
  Span<float> to;
  Span<const PlacedMove> moves;
  Span<const std::uint64_t> sorted_keys;
  Span<const std::int64_t> sorted_vectors;
  LateFault fault;
};

void refuse_vector(const GpuFault& fault) {
  const std::int64_t* const n = fault.numbers;
  require_vector_fits(n[0], n[1], n[2], n[3], n[4]);
}

__global__ void check_indexes(MoveLaunch in, std::int64_t indexed_count, Span<std::uint64_t> keys,
                              Span<std::int64_t> vectors) {
  for (const std::int64_t i : thread_items(indexed_count)) {
    const PlacedMove& move = in.moves[owner_of(i, in.moves, &PlacedMove::first_indexed)];
    const std::int64_t vector = i - move.first_indexed;
    if (move.from.fits(vector, move.width, in.from.size(), in.fault) &&
        move.to.fits(vector, move.width, in.to.size(), in.fault) &&
        move.bags.fits(vector, 1, move.lengths.size(), in.fault) && !move.to.index.empty()) {
      keys.store(move.first_target + vector, move.first_key + move.to.start_of(vector));
      vectors.store(move.first_target + vector, vector);
    }
  }
}

/// One of a move's quads, counted vector by vector. Past the last it has no columns.
struct MovedQuad {
  std::int64_t vector;
  std::int64_t column;
  int count;
};

__device__ __forceinline__ MovedQuad quad_at(const PlacedMove& move, std::int64_t quad) {
  const std::int64_t per_vector = units_covering(move.width, kQuad);
  const std::int64_t vector = quad / per_vector;
  const std::int64_t column = (quad - vector * per_vector) * kQuad;
  return {vector, column, vector < move.count ? columns_within(move.width, column) : 0};
}

/// `at.vector` counts the targets in sorted order.
__device__ void move_sorted(const MoveLaunch& in, const PlacedMove& move, MovedQuad at) {
  const Span<const std::uint64_t> keys = in.sorted_keys.part(move.first_target, move.count);
  const std::uint64_t key = keys.load(at.vector);
  if (at.vector > 0 && keys.load(at.vector - 1) == key) return;
  const std::int64_t target = static_cast<std::int64_t>(key) - move.first_key + at.column;
  Quad result = move.add ? load_quad(in.to, target, at.count) : Quad{};
  for (std::int64_t i = at.vector; i < move.count && keys.load(i) == key; ++i) {
    const std::int64_t vector = in.sorted_vectors.load(move.first_target + i);
    const Quad value =
        move.shaped(vector, load_quad(in.from, move.from.start_of(vector) + at.column, at.count));
    result = move.add ? result + value : value;
  }
  store_quad(in.to, target, at.count, result);
}

/// All the loads come before the first store, so that they are on their way together.
__device__ __forceinline__ void move_apart(const MoveLaunch& in, const PlacedMove& move,
                                           std::int64_t first_quad) {
  MovedQuad at[kQuadsPerLane];
  Quad values[kQuadsPerLane] = {};
#pragma unroll
  for (int i = 0; i < kQuadsPerLane; ++i) {
    at[i] = quad_at(move, first_quad + std::int64_t{i} * kWarpSize);
    if (at[i].count == 0) continue;
    values[i] = load_quad(in.from, move.from.start_of(at[i].vector) + at[i].column, at[i].count);
  }
#pragma unroll
  for (int i = 0; i < kQuadsPerLane; ++i) {
    if (at[i].count == 0) continue;
    const std::int64_t target = move.to.start_of(at[i].vector) + at[i].column;
    const Quad value = move.shaped(at[i].vector, values[i]);
    store_quad(in.to, target, at[i].count,
               move.add ? load_quad(in.to, target, at[i].count) + value : value);
  }
}

__global__ void __launch_bounds__(Launcher::kBlockThreads) move_wave(MoveLaunch in, Range warps) {
  if (in.fault.is_raised()) return;
  for (const std::int64_t i : warp_items(warps.size())) {
    const PlacedMove& move = in.moves[owner_of(warps.begin + i, in.moves, &PlacedMove::first_warp)];
    const std::int64_t first_quad =
        (warps.begin + i - move.first_warp) * kQuadsPerWarp + lane_index();
    if (!move.to.index.empty()) {
      for (std::int64_t step = 0; step < kQuadsPerWarp; step += kWarpSize) {
        const MovedQuad at = quad_at(move, first_quad + step);
        if (at.count > 0) move_sorted(in, move, at);
      }
    } else {
      move_apart(in, move, first_quad);
    }
  }
}

Places places_of(const VectorPlaces& places) {
  return {places.offset, places.stride, span_of(places.index)};
}

/// Moves as their work keeps them, in the order of their waves.
class LaunchedMoves {
 public:
  LaunchedMoves(const Tensor<float>& from, const Tensor<float>& to,
                const std::vector<VectorMove>& moves, const std::vector<MeanDivision>& divisions)
      : from_(span_of(from)), to_(span_of(to)), moves_(1) {
    for (const std::vector<std::int64_t>& wave : waves_of(from, to, moves)) {
      const std::int64_t first_warp = totals().first_warp;
      for (const std::int64_t i : wave) add(moves[i], divisions.empty() ? nullptr : &divisions[i]);
      waves_.push_back({first_warp, totals().first_warp});
    }
  }

  void operator()(Launcher& gpu) const {
    // An index lies elsewhere in each step.
    MoveLaunch launch{
        .from = from_,
        .to = to_,
        .moves = totals().first_indexed > 0 ? gpu.upload(moves_) : gpu.constant(moves_),
        .fault = gpu.watch_later(refuse_vector)};
    if (totals().first_indexed > 0) prepare_indexes(gpu, launch);
    for (const Range warps : waves_) {
      gpu.launch("move_wave", move_wave, gpu.grid_for(warps.size(), kWarpSize), launch, warps);
    }
  }

 private:
  [[nodiscard]] const PlacedMove& totals() const { return moves_.back(); }

  void add(const VectorMove& move, const MeanDivision* division) {
    PlacedMove next = totals();
    PlacedMove& placed = moves_.back();
    placed.count = move.count;
    placed.width = move.width;
    placed.from = places_of(move.from);
    placed.to = places_of(move.to);
    placed.clamp = move.clamp;
    placed.add = move.add;
    if (division != nullptr) {
      placed.bags = {0, 1, span_of(division->bag_of_vector)};
      placed.lengths = span_of(division->lengths);
      placed.max_length = division->max_length;
      if (placed.bags.index.empty()) require_within("bags", {0, move.count}, placed.lengths.size());
    }
    next.first_warp += units_covering(
        move.count * units_covering(std::max<std::int64_t>(move.width, 0), kQuad), kQuadsPerWarp);
    if (!placed.from.index.empty() || !placed.to.index.empty() || !placed.bags.index.empty()) {
      next.first_indexed += move.count;
    }
    if (!placed.to.index.empty()) {
      next.first_target += move.count;
      next.first_key += to_.size() + 1;
    }
    moves_.push_back(next);
  }

  void prepare_indexes(Launcher& gpu, MoveLaunch& launch) const {
    const std::int64_t count = totals().first_target;
    const auto keys = gpu.scratch<std::uint64_t>(count);
    const auto vectors = gpu.scratch<std::int64_t>(count);
    gpu.launch("check_indexes", check_indexes, gpu.grid_for(totals().first_indexed), launch,
               totals().first_indexed, keys, vectors);
    if (count == 0) return;

    const auto sorted_keys = gpu.scratch<std::uint64_t>(count);
    const auto sorted_vectors = gpu.scratch<std::int64_t>(count);
    const auto key_bits = std::bit_width(static_cast<std::uint64_t>(totals().first_key));
    gpu.sort_pairs(keys, sorted_keys, vectors, sorted_vectors, static_cast<int>(key_bits));
    launch.sorted_keys = sorted_keys;
    launch.sorted_vectors = sorted_vectors;
  }

  Span<const float> from_;
  Span<float> to_;
  std::vector<PlacedMove> moves_;
  std::vector<Range> waves_;  ///< Of warps.
};

/// Makes the moves as if one after another. `divisions` is empty, or has one for each move, whose
/// bags then divide what that move reads.
void enqueue_moves(Stream& stream, Work work, const Tensor<float>& from, const Tensor<float>& to,
                   const std::vector<VectorMove>& moves,
                   const std::vector<MeanDivision>& divisions) {
  enqueue(stream, std::move(work), LaunchedMoves(from, to, moves, divisions));
}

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
