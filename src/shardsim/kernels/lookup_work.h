#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/lookup_kernel.h"

// What each call of a LookupKernel reads and writes, on any device. Each function first checks the
// sizes of the operands, and throws ShapeError.
namespace shardsim {

enum class StoreUse : std::uint8_t { SizesOnly, Read, Update };

[[nodiscard]] Work declare_forward(const LookupBatch& batch, const Tensor<float>& output);
[[nodiscard]] Work declare_backward_update(const LookupBatch& batch, const Tensor<float>& gradients,
                                           const std::vector<UpdateStep>& steps);
[[nodiscard]] Work declare_row_gradients(const LookupBatch& batch, const Tensor<float>& gradients,
                                         const std::vector<RowGradients>& results);
[[nodiscard]] Work declare_weight_gradients(const LookupBatch& batch,
                                            const Tensor<float>& gradients,
                                            const Tensor<float>& result);

}  // namespace shardsim
