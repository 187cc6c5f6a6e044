#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/initial_weights.h"
#include "shardsim/device/gpu.h"
#include "shardsim/kernels/row_accessor.h"

namespace shardsim {

struct Parts;

enum class RowAction : std::uint8_t { Reset, Read, Write };

/// Rows of one store on a GPU. A row with the slot kNoRow reads as its initial weights.
struct PlacedRows {
  RowAccessor store;
  InitialWeights initial;
  std::vector<RowSlot> places;
  bool is_whole = false;  ///< In place of `places`: all the rows of a flat store.
};

/// One compilation of the CUDA sources: nvcc's, or the emulator's.
struct GpuKernels {
  /// In one launch. `buffer` is the GPU's, and has for each store the weights of its rows, then
  /// their `momentum1` and then their `exp_avg_sq`. What is written is divided by `divisor`.
  void (*move_rows)(GpuQueue& queue, RowAction action, const std::vector<PlacedRows>& stores,
                    std::span<float> buffer, float divisor);
  Parts (*make_parts)();
};

}  // namespace shardsim
