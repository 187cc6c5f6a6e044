#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/lookup_kernel.h"

// What the host does for each call of a LookupKernel, on any device. The `declare` functions say
// what it reads and writes, after checking the operands with the `require` ones, which throw
// ShapeError.
namespace shardsim {

struct StoreStep : UpdateStep {
  float bias_correction1 = 1;
  float bias_correction2 = 1;
};

/// Runs on the host, since a GPU's pow may round differently.
[[nodiscard]] StoreStep with_bias_corrections(const UpdateStep& step);

enum class StoreUse : std::uint8_t { SizesOnly, Read, Update };

[[nodiscard]] Work declare_forward(const LookupBatch& batch, const Tensor<float>& output);
[[nodiscard]] Work declare_backward_update(const LookupBatch& batch, const Tensor<float>& gradients,
                                           const std::vector<UpdateStep>& steps);
[[nodiscard]] Work declare_row_gradients(const LookupBatch& batch, const Tensor<float>& gradients,
                                         const std::vector<RowGradients>& results);
[[nodiscard]] Work declare_weight_gradients(const LookupBatch& batch,
                                            const Tensor<float>& gradients,
                                            const Tensor<float>& result);

/// Every run lies within the batch's tensors, and its vectors lie apart within `vectors`.
void require_runs_fit(const LookupBatch& batch, const Tensor<float>& vectors);

/// There is a step for each store, and the store has the state that the step's optimizer needs.
void require_steps_fit(const LookupBatch& batch, const std::vector<UpdateStep>& steps);

/// A pooled run's bags tile its ids. `offsets` are the batch's, where the host can read them.
void require_bags_tile_ids(const BagRun& run, const RowStore& store, const std::int64_t* offsets);

/// Its errors. A bag is counted in the batch's offsets.
[[noreturn]] void refuse_untiled_run(std::string_view table, Range run_ids, Range bag_ids);
[[noreturn]] void refuse_reversed_bag(std::string_view table, std::int64_t bag, Range ids);

}  // namespace shardsim
