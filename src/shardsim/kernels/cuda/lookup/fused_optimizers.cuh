#pragma once

#include <cmath>
#include <cstdint>

#include "shardsim/kernels/cuda/lookup/lookup_launch.cuh"

// The optimizers on one row, by one team. docs/sharding.md names the variables and gives the
// order of every operation, which every other kernel must match bit for bit.
namespace shardsim::SHARDSIM_GPU::table_lookup {

/// A lane's quad of one tile. Past the row's end it has fewer than four columns, or none.
struct LaneTile {
  int number;
  int column;
  int count;
};

/// A lane's quads of a vector. The first tile's is in registers, and for most tables it is the only
/// one. The others are in scratch memory that no other thread touches.
class LaneVector {
 public:
  /// `scratch` has a quad for each thread of the grid and each tile but the first.
  __device__ explicit LaneVector(Span<Quad> scratch) : scratch_(scratch) {}

  [[nodiscard]] __device__ __forceinline__ Quad at(LaneTile tile) const {
    return tile.number == 0 ? first_ : scratch_.load(place_of(tile));
  }
  __device__ __forceinline__ void set(LaneTile tile, const Quad& quad) {
    if (tile.number == 0) {
      first_ = quad;
    } else {
      scratch_.store(place_of(tile), quad);
    }
  }

 private:
  __device__ __forceinline__ static std::int64_t place_of(LaneTile tile) {
    return (std::int64_t{tile.number - 1} * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  }

  Span<Quad> scratch_;
  Quad first_{};
};

struct FusedRow {
  Team team;
  TeamBoard* board;
  int width;
  /// Whether it is one tile of whole quads. As a constant of the kernel, this compiles away the
  /// loops over tiles and the scratch memory.
  bool is_whole_tile;
  LaneVector g;
  LaneVector w;
  Span<float> momentum1;
  Span<float> exp_avg_sq;

  /// Every lane visits every tile, so `visit` may meet the team.
  template <typename Visit>
  __device__ __forceinline__ void for_tiles(Visit visit) const {
    if (is_whole_tile) {
      return visit(LaneTile{0, team.first_column(), team.first_column() < width ? kQuad : 0});
    }
#pragma unroll 1
    for (int number = 0; number * team.tile_width() < width; ++number) {
      const int column = number * team.tile_width() + team.first_column();
      visit(LaneTile{number, column, columns_within(width, column)});
    }
  }

  template <typename QuadOf>
  [[nodiscard]] __device__ __forceinline__ float sum_of_squares(QuadOf quad_of) const {
    ColumnSum sum(team, *board);
    for_tiles([&](LaneTile tile) {
      const Quad x = quad_of(tile);
      sum.add(each([&](int i) { return i < tile.count ? x[i] * x[i] : 0.0F; }));
    });
    return sum.total();
  }
  [[nodiscard]] __device__ __forceinline__ float norm(const LaneVector& x) const {
    return std::sqrt(sum_of_squares([&](LaneTile tile) { return x.at(tile); }));
  }

  /// Replaces a per-row state s with keep × s + share × mean(x²), and returns that.
  template <typename QuadOf>
  __device__ __forceinline__ float advance(Span<float> state, float keep, float share,
                                           QuadOf quad_of) const {
    // The team meets in the sum, so every lane has read the state before one writes it.
    const float old = state.load(0);
    const float next = keep * old + share * (sum_of_squares(quad_of) / static_cast<float>(width));
    if (team.lane() == 0) state.store(0, next);
    return next;
  }
};

__device__ __forceinline__ void adagrad(const OptimizerConfig& config, FusedRow& row) {
  row.for_tiles([&](LaneTile tile) {
    const Quad g = row.g.at(tile);
    const Quad s = load_quad(row.momentum1, tile.column, tile.count) + g * g;
    store_quad(row.momentum1, tile.column, tile.count, s);
    row.w.set(tile, row.w.at(tile) - config.learning_rate * g / (root_of(s) + config.eps));
  });
}

__device__ __forceinline__ void rowwise_adagrad(const OptimizerConfig& config, FusedRow& row) {
  const WeightDecayMode mode = config.weight_decay_mode;
  const float s = row.advance(row.momentum1, 1, 1, [&](LaneTile tile) {
    const Quad g = row.g.at(tile);
    return mode == WeightDecayMode::L2 ? g + config.weight_decay * row.w.at(tile) : g;
  });
  const float k = config.learning_rate / (std::sqrt(s) + config.eps);
  const float decay_rate = mode == WeightDecayMode::L2 ? k : config.learning_rate;
  const float keep = mode == WeightDecayMode::None ? 1 : 1 - decay_rate * config.weight_decay;
  row.for_tiles(
      [&](LaneTile tile) { row.w.set(tile, keep * row.w.at(tile) - k * row.g.at(tile)); });
  if (!(config.max_norm > 0)) return;
  const float length = row.norm(row.w);
  if (!(length > config.max_norm)) return;
  const float factor = config.max_norm / length;
  row.for_tiles([&](LaneTile tile) { row.w.set(tile, factor * row.w.at(tile)); });
}

/// Advances both moments, and replaces g with r.
__device__ __forceinline__ void adam_direction(const StoreStep& step, bool per_row, FusedRow& row) {
  const OptimizerConfig& config = step.optimizer;
  float row_denominator = 0;
  if (per_row) {
    const float v = row.advance(row.exp_avg_sq, config.beta2, 1 - config.beta2,
                                [&](LaneTile tile) { return row.g.at(tile); });
    row_denominator = std::sqrt(v / step.bias_correction2) + config.eps;
  }
  row.for_tiles([&](LaneTile tile) {
    const Quad g = row.g.at(tile);
    Quad m = load_quad(row.momentum1, tile.column, tile.count);
    Quad denominator = each([&](int /*i*/) { return row_denominator; });
    if (!per_row) {
      const Quad v = config.beta2 * load_quad(row.exp_avg_sq, tile.column, tile.count) +
                     (1 - config.beta2) * (g * g);
      store_quad(row.exp_avg_sq, tile.column, tile.count, v);
      denominator = root_of(v / step.bias_correction2) + config.eps;
    }
    m = config.beta1 * m + (1 - config.beta1) * g;
    store_quad(row.momentum1, tile.column, tile.count, m);
    row.g.set(tile, m / step.bias_correction1 / denominator + config.weight_decay * row.w.at(tile));
  });
}

__device__ __forceinline__ void lars(const OptimizerConfig& config, FusedRow& row) {
  const float weight_norm = row.norm(row.w);
  const float denominator = row.norm(row.g) + config.weight_decay * weight_norm;
  const float a =
      denominator == 0 ? 0 : config.learning_rate * config.eta * weight_norm / denominator;
  row.for_tiles([&](LaneTile tile) {
    const Quad w = row.w.at(tile);
    const Quad m = config.momentum * load_quad(row.momentum1, tile.column, tile.count) +
                   a * (row.g.at(tile) + config.weight_decay * w);
    store_quad(row.momentum1, tile.column, tile.count, m);
    row.w.set(tile, w - m);
  });
}

__device__ __forceinline__ void optimizer_step(const StoreStep& step, FusedRow& row) {
  const OptimizerType type = step.optimizer.type;
  switch (type) {
    case OptimizerType::RowwiseAdagrad:
      return rowwise_adagrad(step.optimizer, row);
    case OptimizerType::Adagrad:
      return adagrad(step.optimizer, row);
    case OptimizerType::Lars:
      return lars(step.optimizer, row);
    case OptimizerType::Sgd:
    case OptimizerType::Adam:
    case OptimizerType::PartialRowwiseAdam:
    case OptimizerType::Lamb:
    case OptimizerType::PartialRowwiseLamb:
      break;
  }

  // The others all end in w − rate × direction.
  const bool is_partial_lamb = type == OptimizerType::PartialRowwiseLamb;
  float rate = step.optimizer.learning_rate;
  if (type != OptimizerType::Sgd) {
    adam_direction(step, is_partial_lamb || type == OptimizerType::PartialRowwiseAdam, row);
  }
  if (is_partial_lamb || type == OptimizerType::Lamb) {
    const float direction_norm = row.norm(row.g);
    if (direction_norm == 0) return;
    rate *= row.norm(row.w) / direction_norm;
  }
  row.for_tiles([&](LaneTile tile) { row.w.set(tile, row.w.at(tile) - rate * row.g.at(tile)); });
}

}  // namespace shardsim::SHARDSIM_GPU::table_lookup
