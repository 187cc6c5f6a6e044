#include "shardsim/kernels/move_waves.h"

#include <fmt/core.h>

#include <algorithm>

namespace shardsim {
namespace {

bool ranges_meet(Range a, Range b) { return a.begin < b.end && b.begin < a.end; }

Range hull_of(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

/// The elements that a move may write.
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

void require_vectors_fit(const VectorPlaces& places, const VectorMove& move, std::int64_t size) {
  if (!places.index.empty()) return;
  for (const std::int64_t position : {std::int64_t{0}, move.count - 1})
    require_vector_fits(places.offset, places.stride, position, move.width, size);
}

Footprint footprint_of(const VectorMove& move, std::int64_t size) {
  const VectorPlaces& places = move.to;
  Footprint footprint{{0, size}, places.offset, places.stride, move.width};
  if (!places.index.empty()) return footprint;
  const std::int64_t last = footprint.first + places.stride * (move.count - 1);
  footprint.reach = {std::min(footprint.first, last), std::max(footprint.first, last) + move.width};
  return footprint;
}

struct WaveFootprints {
  Range hull;  ///< Spares most moves the comparison with each of `moves`.
  std::vector<Footprint> moves;

  [[nodiscard]] bool may_meet(const Footprint& move) const {
    return ranges_meet(hull, move.reach) &&
           std::ranges::any_of(moves, [&](const Footprint& own) { return own.may_meet(move); });
  }
};

}  // namespace

void require_vector_fits(std::int64_t offset, std::int64_t stride, std::int64_t position,
                         std::int64_t width, std::int64_t size) {
  if (vector_fits(offset, stride, position, width, size)) return;
  throw ShapeError(
      fmt::format("a vector of width {} at element {} + {} x {} lies outside a tensor of {}", width,
                  offset, stride, position, size));
}

std::vector<std::vector<std::int64_t>> waves_of(const Tensor<float>& from, const Tensor<float>& to,
                                                const std::vector<VectorMove>& moves) {
  std::vector<std::vector<std::int64_t>> waves;
  std::vector<WaveFootprints> footprints;
  for (std::int64_t i = 0; i < count_of(moves); ++i) {
    const VectorMove& move = moves[i];
    if (move.count <= 0) continue;
    require_vectors_fit(move.from, move, from.size());
    require_vectors_fit(move.to, move, to.size());
    const Footprint own = footprint_of(move, to.size());
    std::size_t wave = waves.size();
    while (wave > 0 && !footprints[wave - 1].may_meet(own)) --wave;
    if (wave == waves.size()) {
      waves.emplace_back();
      footprints.push_back({own.reach});
    }
    waves[wave].push_back(i);
    footprints[wave].hull = hull_of(footprints[wave].hull, own.reach);
    footprints[wave].moves.push_back(own);
  }
  return waves;
}

}  // namespace shardsim
