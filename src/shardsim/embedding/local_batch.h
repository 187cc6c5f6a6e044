#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/device/tensor.h"
#include "shardsim/kernels/lookup_kernel.h"

namespace shardsim {

/// A run of bags, and where it came from.
struct LocalRun {
  /// Its `store` is a position among the TableBatch's shards, and its bags are in `answer_offsets`.
  BagRun bags;
  Range arrived_bags;  ///< In `lengths` and `offsets`.
  Rank source = 0;
  std::int32_t lookup = 0;
  std::int32_t feature_index = 0;
  Rank sender = 0;        ///< The source's number in the group that it was exchanged in.
  std::int32_t held = 0;  ///< Among the rank's pieces.
};

/// The ids that one rank looks up in one step. Runs stay in the order of arrival, source by source,
/// so that neither the ids nor the vectors that answer them need to be permuted.
struct LocalBatch {
  std::vector<LocalRun> runs;
  Tensor<std::int32_t> lengths;
  Tensor<std::int64_t> offsets;
  Tensor<std::int64_t> answer_offsets;  ///< Without the empty bags that need no answer.
  Tensor<std::int64_t> ids;
  Tensor<float> id_weights;  ///< As they arrived: weights, or positions.

  Tensor<std::int64_t> rows;  ///< `ids` after managed collision.
  Tensor<float> weights;      ///< `id_weights` with positions turned into their weights.
  bool awaits_backward = false;

  void record_stream(Stream& stream) const {
    lengths.record_stream(stream);
    offsets.record_stream(stream);
    answer_offsets.record_stream(stream);
    ids.record_stream(stream);
    id_weights.record_stream(stream);
    rows.record_stream(stream);
    weights.record_stream(stream);
  }
};

}  // namespace shardsim
