#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"
#include "shardsim/device/tensor.h"
#include "shardsim/kernels/row_store.h"

namespace shardsim {

/// Consecutive bags that read one store. Their vectors (outputs, or gradients of outputs) are as
/// wide as the store: one per bag if `pooled`, and otherwise one per id.
struct BagRun {
  std::int32_t store = 0;
  Range bags;  ///< In LookupBatch::offsets. Unused unless `pooled`.
  Range ids;   ///< In LookupBatch::rows and ::weights.
  bool pooled = true;
  bool weighted = false;
  std::int64_t vector_offset = 0;  ///< Of the first vector, in floats.
  std::int64_t vector_stride = 0;  ///< From one vector to the next, in floats.

  [[nodiscard]] constexpr std::int64_t vector_count() const {
    return pooled ? bags.size() : ids.size();
  }
};

/// The ids of many tables, for one launch.
struct LookupBatch {
  std::vector<std::shared_ptr<RowStore>> stores;
  std::vector<BagRun> runs;
  Tensor<std::int64_t> offsets;  ///< Bag b has the ids from offsets[b] to offsets[b + 1].
  Tensor<std::int64_t> rows;     ///< Local rows. kNoRow reads as zeros and is not trained.
  Tensor<float> weights;
};

/// One store's share of an update.
struct UpdateStep {
  OptimizerConfig optimizer;
  std::int64_t number = 1;     ///< Adam's t, from 1.
  float gradient_divisor = 1;  ///< Divides a row's gradient once, after its full sum.
};

/// Explicit gradients of one store: distinct ascending rows, padded with kNoRow, and a vector each.
/// The padding's vectors are zeros.
struct RowGradients {
  Tensor<std::int64_t> rows;
  Tensor<float> vectors;
};

/// Table-batched lookup and training. Pooling is always a sum; the caller divides for a mean.
///
/// Sums start from zero and add in the order of runs, then of ids, with a weight multiplied in
/// first; a GPU sums a hot row in chunks (cuda/chunks.h). Sums across columns have one fixed order.
/// Every kernel of a device therefore gives the same bits, on every SIMD target. Operands that
/// disagree in size are a ShapeError, never an access out of bounds. Bags must tile a pooled run.
///
/// Reading a sparse store makes its missing rows, so the work declares that as a write.
class LookupKernel {
 public:
  virtual ~LookupKernel() = default;

  /// Writes the vectors of every run into `output`, and nothing else.
  virtual void forward(Stream& stream, const LookupBatch& batch,
                       const Tensor<float>& output) const = 0;

  /// Updates each row that occurs once, from the sum of its gradients. `steps` is one per store.
  virtual void backward_update(Stream& stream, const LookupBatch& batch,
                               const Tensor<float>& gradients,
                               const std::vector<UpdateStep>& steps) const = 0;

  /// Sums the gradients of each store's rows into `results`, one per store, each with room for the
  /// lesser of the store's rows and its ids in the batch.
  virtual void row_gradients(Stream& stream, const LookupBatch& batch,
                             const Tensor<float>& gradients,
                             const std::vector<RowGradients>& results) const = 0;

  /// For each id of a weighted run, the dot product of its row and its bag's gradient: the gradient
  /// of its weight. `result` is as long as the batch's rows; other entries are left alone.
  virtual void weight_gradients(Stream& stream, const LookupBatch& batch,
                                const Tensor<float>& gradients,
                                const Tensor<float>& result) const = 0;
};

/// SIMD, with the optimizer applied inside backward.
[[nodiscard]] std::shared_ptr<const LookupKernel> make_cpu_fused_kernel();
/// Plain loops: a lookup, then explicit gradients, then a separate optimizer step.
[[nodiscard]] std::shared_ptr<const LookupKernel> make_cpu_dense_kernel();
/// The SIMD target that the fused kernel runs on here, such as "AVX2".
[[nodiscard]] std::string cpu_simd_target();

}  // namespace shardsim
