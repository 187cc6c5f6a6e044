#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/scenario/batches/step_inputs.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// Hands out a scenario's samples consecutively, rank by rank and step by step. Files are streamed.
class BatchLoader {
 public:
  virtual ~BatchLoader() = default;

  /// The next step, or nothing after the last. Throws InputError for a bad line in a file.
  [[nodiscard]] virtual std::optional<StepInputs> next() = 0;
  /// What the user should know about the data so far, such as that the file ran out.
  [[nodiscard]] virtual std::vector<std::string> warnings() const = 0;
  /// How the rows so far were understood, if they come from a file.
  [[nodiscard]] virtual std::optional<DataSummary> summary() const = 0;
  /// The features whose weights come from a file, and have all been 0 so far.
  [[nodiscard]] virtual std::vector<std::string> weightless_features() const = 0;
};

/// Where a resumed run goes on: the global number of its first sample, and of its first step.
struct LoaderPosition {
  std::int64_t sample = 0;
  std::int64_t step = 0;
};

[[nodiscard]] inline LoaderPosition position_after(const StepInputs& step) {
  const RankInputs& last = step.ranks.back();
  return {last.first_sample + last.features.stride, step.info.step + 1};
}

/// Loads `step_count_of(scenario)` steps from `start`; literal batches are all loaded, and only
/// numbered from there. Requires a scenario that passes `preflight`. Throws InputError if the data
/// file is missing or lacks a feature, or if one step would be too large to hold.
[[nodiscard]] std::unique_ptr<BatchLoader> make_batch_loader(const Scenario& scenario,
                                                             LoaderPosition start = {});

/// Replaces synthetic data, or a file's, by literal batches that hold the same samples, less those
/// of ranks that a checkpoint leaves behind. Requires a scenario that passes preflight.
void write_out_batches(Scenario& scenario);

}  // namespace shardsim::sim
