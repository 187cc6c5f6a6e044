#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/lookup.h"
#include "shardsim/embedding/local_batch.h"
#include "shardsim/kernels/position_kernel.h"

namespace shardsim {

/// The learned weights of all feature processors, end to end in one tensor. Ids bring their
/// position in the bag with them, since a shard may see only part of a bag and input distribution,
/// which runs ahead, must read nothing that is trained.
class PositionWeights {
 public:
  PositionWeights(Stream& stream, const std::vector<TableConfig>& tables,
                  const std::vector<Lookup>& lookups, std::shared_ptr<const PositionKernel> kernel);

  [[nodiscard]] bool empty() const { return values_.empty(); }
  [[nodiscard]] const Tensor<float>& values() const { return values_; }
  /// Each lookup's part of `values`, which is empty without a processor.
  [[nodiscard]] const std::vector<Range>& ranges() const { return ranges_; }
  [[nodiscard]] bool applies_to(const LocalBatch& batch) const;

  /// Sets `batch.weights`.
  void weigh(Stream& stream, LocalBatch& batch) const;
  /// Adds each id's gradient to its position's, in `gradient`, which is shaped like `values`.
  void accumulate(Stream& stream, const LocalBatch& batch, const Tensor<float>& id_gradients,
                  const Tensor<float>& gradient) const;
  /// One SGD step along gradient / divisor.
  void update(Stream& stream, const Tensor<float>& gradient, std::int32_t divisor) const;

 private:
  std::shared_ptr<const PositionKernel> kernel_;
  std::vector<Range> ranges_;
  std::vector<LearningRange> learning_;
  Tensor<float> values_;
};

}  // namespace shardsim
