#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/observer.h"
#include "shardsim/core/random.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// Draws RankInputs::gradients.
class OutputGradients {
 public:
  explicit OutputGradients(const Scenario& scenario);

  /// Requires the keys of `input_features_of`, in that order.
  [[nodiscard]] std::vector<Vectors> draw(const JaggedBatch& batch,
                                          std::int64_t first_sample) const;

 private:
  struct Reader {
    std::size_t key = 0;
    Pooling pooling = Pooling::Sum;
    std::int64_t width = 0;
    std::int64_t max_length = 0;  ///< Ids beyond it are cut off.
    Random random;
  };

  struct Bags {
    std::span<const std::int32_t> lengths;
    std::span<const std::int64_t> inverse;
    std::int64_t first_sample = 0;
    std::int64_t sample_count = 0;

    [[nodiscard]] std::int64_t bag_of(std::int64_t sample) const {
      return inverse.empty() ? sample : inverse[sample];
    }
  };

  [[nodiscard]] Vectors pooled(const Reader& reader, const Bags& bags) const;
  [[nodiscard]] Vectors sequence(const Reader& reader, const Bags& bags) const;
  void add(Random random, std::int64_t multiple, Vectors& vectors, std::int64_t index) const;

  std::vector<Reader> readers_;
  std::int64_t world_size_;
  bool exact_;
};

}  // namespace shardsim::sim
