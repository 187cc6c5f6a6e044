#pragma once

#include <string>
#include <vector>

#include "shardsim/scenario/scenario.h"

// The least memory that work will take, over all its ranks. Only what is certain is counted, so
// that work which fits is never refused; the ids of a file, for one, are not known beforehand.
namespace shardsim::sim {

struct MemoryNeed {
  struct Part {
    double bytes = 0;  ///< Sizes within their limits can multiply to more than 64 bits.
    std::string purpose;
    std::string remedy;
  };
  std::vector<Part> parts;

  [[nodiscard]] double bytes() const;
  /// Requires a part.
  [[nodiscard]] const Part& largest_part() const;
};

struct RunManner {
  bool metadata_only = false;
  bool is_recorded = false;
};

/// Requires a scenario that passes `preflight`.
[[nodiscard]] MemoryNeed memory_to_run(const Scenario& scenario, RunManner manner);

/// What one copy of the model takes before any step: the shards that are held whole, and the ranks.
[[nodiscard]] MemoryNeed memory_of_model(const EmbeddingsConfig& config, const World& world);

}  // namespace shardsim::sim
