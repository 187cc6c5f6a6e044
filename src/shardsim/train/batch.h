#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/device/keyed_jagged_tensor.h"

namespace shardsim {

/// One rank's input for one step.
struct Batch {
  JaggedBatch features;
  std::vector<float> dense;  ///< Sample by sample.
  std::vector<float> labels;
  /// The mode travels with the batch, so one that was queued for evaluation is never trained on.
  bool training = true;
  std::optional<std::int64_t> clock;  ///< MPZCH's time; left out, the step's number.
};

/// A batch as tensors, on the host at first.
struct DeviceBatch {
  StepInfo step;
  KeyedJaggedTensor features;
  Tensor<float> dense;
  Tensor<float> labels;

  [[nodiscard]] DeviceBatch to(Stream& stream) const {
    return {step, features.to(stream), dense.to(stream), labels.to(stream)};
  }
  void record_stream(Stream& stream) const {
    features.record_stream(stream);
    dense.record_stream(stream);
    labels.record_stream(stream);
  }
};

/// One pass over a rank's batches. The loader is never called again once it has returned nothing.
class BatchIterator {
 public:
  explicit BatchIterator(std::function<std::optional<Batch>()> load) : load_(std::move(load)) {}

  [[nodiscard]] std::optional<Batch> next() {
    std::optional<Batch> batch = load_ ? load_() : std::nullopt;
    if (!batch) load_ = nullptr;
    return batch;
  }

 private:
  friend class BatchQueue;

  std::function<std::optional<Batch>()> load_;
  bool ended_on_all_ranks_ = false;
};

}  // namespace shardsim
