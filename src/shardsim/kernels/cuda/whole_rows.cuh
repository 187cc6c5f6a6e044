#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/kernels/cuda/launch.cuh"
#include "shardsim/kernels/row_store.h"

// RowStore's `reset`, `read` and `write`, in one launch for any number of stores. In a buffer, a
// store has the weights of all its rows, then their `momentum1` and then their `exp_avg_sq`.
namespace shardsim::SHARDSIM_GPU {

/// A row outside the store is a ShapeError.
struct StoreRows {
  RowStore* store = nullptr;
  std::span<const std::int64_t> rows;
};

void reset_rows(Launcher& gpu, const std::vector<StoreRows>& stores);
void read_rows(Launcher& gpu, const std::vector<StoreRows>& stores, Span<float> buffer);
/// Writes buffer / divisor. Requires distinct rows.
void write_rows(Launcher& gpu, const std::vector<StoreRows>& stores, Span<float> buffer,
                float divisor);

}  // namespace shardsim::SHARDSIM_GPU
