#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/observer.h"
#include "shardsim/device/tensor.h"

namespace shardsim {

/// One lookup's vectors within a tensor: vector i is the `width` floats from offset + i × stride.
struct VectorBlock {
  std::int64_t offset = 0;
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;
};

/// The outputs of one batch. `values` starts with a matrix that has a row per sample and the pooled
/// lookups side by side; each sequence lookup follows with a row per id. A gradient has the same
/// layout.
struct Embeddings {
  Tensor<float> values;
  std::vector<VectorBlock> blocks;  ///< In the order of `lookups_of`, whatever the plan.
};

/// Copies each lookup's vectors out of values that are laid out as `blocks` say.
[[nodiscard]] std::vector<Vectors> unpack(std::span<const float> values,
                                          const std::vector<VectorBlock>& blocks);

/// The inverse of `unpack`. Throws ShapeError unless the shapes are the blocks'.
[[nodiscard]] std::vector<float> pack(const std::vector<Vectors>& vectors,
                                      const std::vector<VectorBlock>& blocks);

}  // namespace shardsim
