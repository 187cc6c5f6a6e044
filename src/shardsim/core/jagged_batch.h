#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim {

/// One rank's sparse features as plain values, laid out as TorchRec's KeyedJaggedTensor is: key by
/// key, and within a key bag by bag.
struct JaggedBatch {
  std::vector<std::string> keys;
  std::int64_t stride = 0;                   ///< Samples in the batch.
  std::vector<std::int64_t> stride_per_key;  ///< Bags of each key.
  std::vector<std::int32_t> lengths;         ///< Ids in each bag.
  std::vector<std::int64_t> values;
  std::vector<float> weights;  ///< One per id, or none at all.
  /// Variable batch, one list per key: sample s pools the key's bag inverse_indices[key][s]. A key
  /// with an empty list has one bag per sample. Sequence lookups ignore the lists.
  std::vector<std::vector<std::int64_t>> inverse_indices;

  /// Appends a key. `id_weights` is shaped like `bags`, or empty, or else this throws InputError.
  /// Once any key has weights, the ids of the others weigh 1.
  void add(std::string key, const std::vector<std::vector<std::int64_t>>& bags,
           const std::vector<std::vector<float>>& id_weights = {},
           std::vector<std::int64_t> inverse = {});

  friend bool operator==(const JaggedBatch&, const JaggedBatch&) = default;
};

/// What the caller says about a batch as it enters the embeddings.
struct StepInfo {
  std::int64_t step = 0;  ///< Counts batches, training or not.
  bool training = true;
  std::int64_t clock = 0;  ///< MPZCH's time.
};

}  // namespace shardsim
