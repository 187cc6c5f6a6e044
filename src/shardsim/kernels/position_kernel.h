#pragma once

#include <memory>
#include <vector>

#include "shardsim/device/tensor.h"

namespace shardsim {

/// Ids of one feature, and the weights that their positions index.
struct PositionedIds {
  Range ids;
  Range weights;
};

/// Weights that learn at one rate.
struct LearningRange {
  Range weights;
  float learning_rate = 0;
};

/// The kernels of position weights. `positions` has each id's place in its bag, and one that is not
/// among its run's weights is an InvariantError. Runs that share a weight share all of them.
class PositionKernel {
 public:
  virtual ~PositionKernel() = default;

  /// Sets the runs' `id_weights` to the `values` at their positions, and leaves the others.
  virtual void weigh(Stream& stream, std::vector<PositionedIds> runs,
                     const Tensor<float>& positions, const Tensor<float>& values,
                     const Tensor<float>& id_weights) const = 0;
  /// Adds each id's gradient to its position's in `sums`.
  virtual void accumulate(Stream& stream, std::vector<PositionedIds> runs,
                          const Tensor<float>& positions, const Tensor<float>& id_gradients,
                          const Tensor<float>& sums) const = 0;
  /// One SGD step along sums / divisor.
  virtual void update(Stream& stream, std::vector<LearningRange> ranges, const Tensor<float>& sums,
                      float divisor, const Tensor<float>& values) const = 0;
};

[[nodiscard]] std::shared_ptr<const PositionKernel> make_cpu_position_kernel();

}  // namespace shardsim
