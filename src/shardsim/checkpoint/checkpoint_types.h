#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardsim/core/error.h"

namespace shardsim {

/// A checkpoint is missing or damaged, belongs to another model, or cannot go where it was to.
class CheckpointError : public InputError {
 public:
  using InputError::InputError;
};

/// Where training goes on.
struct DataPosition {
  std::int64_t sample = 0;  ///< The global number of the next sample.
  std::int64_t step = 0;    ///< The number of the next step.
  std::int64_t epoch = 0;

  friend bool operator==(const DataPosition&, const DataPosition&) = default;
};

struct SavedTensor {
  std::vector<std::int64_t> shape;
  std::vector<float> values;  ///< Row-major.

  friend bool operator==(const SavedTensor&, const SavedTensor&) = default;
};

/// What a checkpoint holds for its caller, beside the embeddings. It is the same on every rank.
struct TrainingState {
  DataPosition position;
  std::map<std::string, SavedTensor> tensors;  ///< Such as a dense model's parameters.

  friend bool operator==(const TrainingState&, const TrainingState&) = default;
};

/// The state of one table that another plan could not take over as it was.
struct Conversion {
  std::int64_t moved_residents = 0;    ///< Placed anew, with their embedding and its state.
  std::int64_t dropped_residents = 0;  ///< Found no slot, and lost their embedding.
  std::int64_t reset_rows = 0;         ///< Rows that misses shared, which start afresh.
  std::int64_t moved_history_ids = 0;  ///< Now compete for the slots of another shard.
  std::int64_t blended_states = 0;     ///< Row-wise optimizer values from other column blocks.
  std::int64_t averaged_rows = 0;      ///< Rows in which 2D replicas differed.

  Conversion& operator+=(const Conversion& other);
  friend bool operator==(const Conversion&, const Conversion&) = default;
};

/// One sentence for each kind of loss or change; none if the table carried over exactly.
[[nodiscard]] std::vector<std::string> warnings_of(const std::string& table,
                                                   const Conversion& conversion);

}  // namespace shardsim
