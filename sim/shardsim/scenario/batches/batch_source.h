#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/jagged_batch.h"
#include "shardsim/core/random.h"
#include "shardsim/scenario/scenario.h"

// Where a loader's ids come from: the seed, the scenario's own batches, or a file.
namespace shardsim::sim {

/// A feature that at least one table reads.
struct InputFeature {
  std::string name;
  std::vector<std::size_t> tables;  ///< Its readers, ascending.
  bool weighted = false;            ///< One of them is.
};

/// In the order of their first lookups, which is the order of a loaded batch's keys.
[[nodiscard]] std::vector<InputFeature> input_features_of(const Scenario& scenario);
[[nodiscard]] bool has_weighted_table(const Scenario& scenario);
[[nodiscard]] SyntheticBags synthetic_bags_of(const Scenario& scenario, std::size_t table);

/// Draws the weights of one feature's ids. Those of a feature that no weighted table reads are 1.
class IdWeightSource {
 public:
  IdWeightSource(const Scenario& scenario, const InputFeature& feature);

  /// Appends the weights of the bag with this global number, if the batch carries any.
  void append(std::int64_t bag, std::int64_t length, std::vector<float>& weights) const;

 private:
  Random random_;
  bool carried_;
  bool drawn_;
  bool exact_;
};

class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// Called rank by rank and step by step. Steps count from the first that is loaded.
  [[nodiscard]] virtual JaggedBatch next_batch(std::int64_t step, Rank rank,
                                               std::int64_t first_sample) = 0;
  [[nodiscard]] virtual bool exhausted() { return false; }
  [[nodiscard]] virtual std::vector<std::string> warnings() const { return {}; }
  [[nodiscard]] virtual std::optional<DataSummary> summary() const { return std::nullopt; }
  [[nodiscard]] virtual std::vector<std::string> weightless_features() const { return {}; }
};

// Each keeps a reference to the scenario.
[[nodiscard]] std::unique_ptr<BatchSource> make_synthetic_source(const Scenario& scenario);
[[nodiscard]] std::unique_ptr<BatchSource> make_literal_source(const Scenario& scenario);
[[nodiscard]] std::unique_ptr<BatchSource> make_file_source(const Scenario& scenario,
                                                            std::int64_t skipped_samples);

[[nodiscard]] std::int64_t sample_count_of(const LiteralFeature& feature);
[[nodiscard]] std::int64_t sample_count_of(const LiteralBatch& batch);

}  // namespace shardsim::sim
