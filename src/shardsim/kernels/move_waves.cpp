#include "shardsim/kernels/move_waves.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

namespace shardsim {
namespace {

bool ranges_meet(Range a, Range b) { return a.begin < b.end && b.begin < a.end; }

Range hull_of(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

/// What one side of a move may touch. It counts floats from address 0, so that it also serves for
/// tensors that share memory.
struct Footprint {
  Range reach;
  std::int64_t first = 0;
  std::int64_t stride = 0;
  std::int64_t width = 0;

  [[nodiscard]] bool may_meet(const Footprint& other) const {
    if (!ranges_meet(reach, other.reach)) return false;
    if (stride != other.stride || stride <= 0) return true;
    // They are columns of one matrix, whichever of its rows they take.
    const std::int64_t gap = ((other.first - first) % stride + stride) % stride;
    return gap < width || gap + other.width > stride;
  }
};

Footprint footprint_of(const Tensor<float>& tensor, const VectorPlaces& places,
                       const VectorMove& move) {
  const auto base = static_cast<std::int64_t>(
      reinterpret_cast<std::uintptr_t>(tensor.span().data()) / sizeof(float));
  Footprint footprint{
      {base, base + tensor.size()}, base + places.offset, places.stride, move.width};
  if (!places.index.empty()) return footprint;
  for (const std::int64_t position : {std::int64_t{0}, move.count - 1}) {
    require_vector_fits(places.offset, places.stride, position, move.width, tensor.size());
  }
  const std::int64_t last = footprint.first + places.stride * (move.count - 1);
  footprint.reach = {std::min(footprint.first, last), std::max(footprint.first, last) + move.width};
  return footprint;
}

struct MoveFootprints {
  Footprint read;
  Footprint written;

  [[nodiscard]] bool conflicts_with(const MoveFootprints& other) const {
    return written.may_meet(other.written) || written.may_meet(other.read) ||
           read.may_meet(other.written);
  }
};

struct WaveFootprints {
  MoveFootprints hull;  ///< Spares most moves the comparison with each of `moves`.
  std::vector<MoveFootprints> moves;

  [[nodiscard]] bool conflicts_with(const MoveFootprints& move) const {
    return hull.conflicts_with(move) && std::ranges::any_of(moves, [&](const MoveFootprints& own) {
             return own.conflicts_with(move);
           });
  }
  void add(const MoveFootprints& move) {
    hull.read.reach = hull_of(moves.empty() ? move.read.reach : hull.read.reach, move.read.reach);
    hull.written.reach =
        hull_of(moves.empty() ? move.written.reach : hull.written.reach, move.written.reach);
    moves.push_back(move);
  }
};

bool is_tangled_move(const VectorMove& move, const MoveFootprints& own) {
  const bool is_indexed = !move.to.index.empty();
  if (!is_indexed && move.count > 1 && std::abs(move.to.stride) < move.width) return true;
  const bool is_in_place = !is_indexed && move.from.index.empty() &&
                           own.read.first == own.written.first &&
                           own.read.stride == own.written.stride;
  return !is_in_place && own.read.may_meet(own.written);
}

}  // namespace

void require_vector_fits(std::int64_t offset, std::int64_t stride, std::int64_t position,
                         std::int64_t width, std::int64_t size) {
  if (vector_fits(offset, stride, position, width, size)) return;
  throw ShapeError(
      fmt::format("a vector of width {} at element {} + {} x {} lies outside a tensor of {}", width,
                  offset, stride, position, size));
}

std::vector<std::vector<WaveMove>> waves_of(const Tensor<float>& from, const Tensor<float>& to,
                                            const std::vector<VectorMove>& moves) {
  std::vector<std::vector<WaveMove>> waves;
  std::vector<WaveFootprints> footprints;
  for (std::int64_t i = 0; i < count_of(moves); ++i) {
    const VectorMove& move = moves[i];
    if (move.count <= 0) continue;
    const MoveFootprints own{footprint_of(from, move.from, move), footprint_of(to, move.to, move)};
    std::size_t wave = waves.size();
    while (wave > 0 && !footprints[wave - 1].conflicts_with(own)) --wave;
    if (wave == waves.size()) {
      waves.emplace_back();
      footprints.emplace_back();
    }
    waves[wave].push_back({i, is_tangled_move(move, own)});
    footprints[wave].add(own);
  }
  return waves;
}

}  // namespace shardsim
