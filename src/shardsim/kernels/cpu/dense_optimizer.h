#pragma once

#include <span>

#include "shardsim/kernels/lookup_kernel.h"

// The dense kernel's arithmetic on one row. docs/optimizers.md gives the order of every operation,
// which the fused kernel must match bit for bit.
namespace shardsim::cpu {

/// Column c adds to lane c mod 16, and the lanes are then folded in halves.
[[nodiscard]] float dense_dot(std::span<const float> a, std::span<const float> b);

/// One row's weights, widened to fp32, and its state.
struct DenseRow {
  std::span<float> weights;
  std::span<float> momentum1;
  std::span<float> exp_avg_sq;
};

/// `gradient` has been divided already.
void dense_optimizer_step(const UpdateStep& step, std::span<const float> gradient, DenseRow row);

}  // namespace shardsim::cpu
