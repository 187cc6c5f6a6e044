#pragma once

#include <cstdint>

#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/cuda/lookup/quad.cuh"

// A *team* is the lanes that share one bag or row, a quad each: a whole warp, or for a narrow table
// a part of one. A *tile* is the columns that a team covers at once.
namespace shardsim::SHARDSIM_GPU::quads {

/// A power of two from `least` to a warp.
[[nodiscard]] constexpr int team_size_for(std::int64_t width, int least) {
  int size = least;
  while (size < kWarpSize && std::int64_t{size} * kQuad < width) size *= 2;
  return size;
}

struct Team {
  int size;

  [[nodiscard]] __device__ int lane() const { return static_cast<int>(threadIdx.x) & (size - 1); }
  [[nodiscard]] __device__ int first_column() const { return kQuad * lane(); }
  [[nodiscard]] __device__ int tile_width() const { return kQuad * size; }
  /// The items, of `count`, that fall to this team.
  [[nodiscard]] __device__ Strided items(std::int64_t count) const {
    const std::int64_t teams = blockDim.x / size;
    return {blockIdx.x * teams + threadIdx.x / size, count, gridDim.x * teams};
  }
  __device__ void sync() const {
    __syncwarp(kFullWarp >> (kWarpSize - size) << (lane_index() - lane()));
  }
};

/// A quad for each thread of a block.
using TeamBoard = Shared<Quad, Launcher::kBlockThreads>;

/// A sum over a row's columns in the CPU's order: column c adds to partial sum c mod 16, and the
/// sixteen are then folded in halves. Each lane keeps four of them, so a team needs four lanes.
/// All its lanes must make the same calls.
class ColumnSum {
 public:
  static constexpr int kLeastLanes = 4;

  __device__ ColumnSum(Team team, TeamBoard& board) : team_(team), board_(&board) {}

  /// The next tile's terms. Columns past the row's end must be zero.
  __device__ __forceinline__ void add(const Quad& terms) {
    if (team_.size == kLeastLanes) {
      sums_ = sums_ + terms;
      return;
    }
    post(terms);
    for (int lane = team_.lane() % kLeastLanes; lane < team_.size; lane += kLeastLanes) {
      sums_ = sums_ + posted_by(lane);
    }
    team_.sync();
  }

  [[nodiscard]] __device__ __forceinline__ float total() const {
    post(sums_);
    const Quad folded = (posted_by(0) + posted_by(2)) + (posted_by(1) + posted_by(3));
    team_.sync();
    return (folded[0] + folded[2]) + (folded[1] + folded[3]);
  }

 private:
  __device__ __forceinline__ void post(const Quad& quad) const {
    board_->store(threadIdx.x, quad);
    team_.sync();
  }
  [[nodiscard]] __device__ __forceinline__ Quad posted_by(int lane) const {
    return board_->load(threadIdx.x - team_.lane() + lane);
  }

  Team team_;
  TeamBoard* board_;
  Quad sums_{};
};

/// Of the team that updates a row.
[[nodiscard]] constexpr int row_team_size(std::int64_t width) {
  return team_size_for(width, ColumnSum::kLeastLanes);
}

}  // namespace shardsim::SHARDSIM_GPU::quads
