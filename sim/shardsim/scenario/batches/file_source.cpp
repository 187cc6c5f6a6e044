#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/readers/ordered_samples.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/batches/data_file.h"

namespace shardsim::sim {
namespace {

// At least one, since a run of no steps still checks the file.
std::int64_t samples_wanted_by(const Scenario& scenario) {
  constexpr std::int64_t kMoreThanAnyFile = std::int64_t{1} << 61;
  std::int64_t per_step = 0;
  for (Rank rank = 0; rank < scenario.world_size; ++rank) per_step += batch_size_of(scenario, rank);
  if (per_step == 0 || scenario.steps == 0) return 1;
  return std::min(scenario.steps, kMoreThanAnyFile / per_step) * per_step;
}

class FileSource final : public BatchSource {
 public:
  FileSource(const Scenario& scenario, std::int64_t skipped_samples)
      : scenario_(scenario),
        samples_(open_data_file(scenario), scenario.data.sort_by),
        skipped_count_(skipped_samples) {
    const std::vector<std::string> drawn =
        features_lacking_weights(scenario, samples_.file().summary());
    for (const InputFeature& feature : input_features_of(scenario)) {
      Column& column = columns_.emplace_back(Column{feature.name});
      if (!feature.weighted || std::ranges::count(drawn, feature.name) > 0) {
        column.source.emplace(scenario, feature);
      }
    }
    // A sort needs every row.
    if (scenario.data.sort_by.empty()) {
      samples_.file().select_rows({skipped_samples, skipped_samples + samples_wanted_by(scenario)});
      sample_count_ = skipped_samples;
    }
    if (!peek() && sample_count_ == 0) refuse_data_without_samples(scenario.data.paths);
    while (sample_count_ < skipped_samples && !exhausted()) consume();
  }

  JaggedBatch next_batch(std::int64_t /*step*/, Rank rank, std::int64_t first_sample) override {
    JaggedBatch batch;
    for (; batch.stride < batch_size_of(scenario_, rank) && !exhausted(); ++batch.stride) {
      for (std::size_t i = 0; i < columns_.size(); ++i) columns_[i].append(sample_, i);
      consume();
    }
    for (Column& column : columns_) column.move_to(batch, first_sample);
    return batch;
  }

  // Only asked when a sample is wanted, so a file that ends with the last step is not short.
  bool exhausted() override {
    ran_out_ = ran_out_ || !peek();
    return ran_out_;
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    std::vector<std::string> warnings = samples_.file().warnings();
    if (!ran_out_) return warnings;
    const std::string name = escape_controls(name_of_data(scenario_.data.paths));
    // The rows that were skipped were not counted, so there may have been fewer.
    warnings.push_back(sample_count_ == skipped_count_
                           ? fmt::format("{} has no samples beyond the {} before the checkpoint",
                                         name, sample_count_)
                           : fmt::format("{} ran out after {} samples, so the run stops short",
                                         name, sample_count_));
    return warnings;
  }

  [[nodiscard]] std::optional<DataSummary> summary() const override {
    return samples_.file().summary();
  }

  [[nodiscard]] std::vector<std::string> weightless_features() const override {
    std::vector<std::string> names;
    for (const Column& column : columns_) {
      if (!column.source && !column.has_weighed) names.push_back(column.name);
    }
    return names;
  }

 private:
  /// Gathers one feature, since a file is laid out by sample and a batch by feature.
  struct Column {
    std::string name;
    std::optional<IdWeightSource> source;  ///< Unless the file has the weights.
    std::vector<std::int32_t> lengths;
    std::vector<std::int64_t> values;
    std::vector<float> weights;
    bool has_weighed = false;  ///< The file has given a weight other than 0.

    void append(const Sample& sample, std::size_t feature) {
      const std::vector<std::int64_t>& bag = sample.bags[feature];
      lengths.push_back(static_cast<std::int32_t>(bag.size()));
      values.insert(values.end(), bag.begin(), bag.end());
      if (source) return;
      const std::vector<float>& given = sample.weights[feature];
      SHARDSIM_ASSERT(given.size() == bag.size());
      weights.insert(weights.end(), given.begin(), given.end());
      has_weighed = has_weighed || std::ranges::count(given, 0.0F) < count_of(given);
    }

    void move_to(JaggedBatch& batch, std::int64_t sample) {
      batch.keys.push_back(name);
      batch.stride_per_key.push_back(batch.stride);
      batch.inverse_indices.emplace_back();
      batch.lengths.insert(batch.lengths.end(), lengths.begin(), lengths.end());
      batch.values.insert(batch.values.end(), values.begin(), values.end());
      if (source) {
        for (const std::int32_t length : lengths) source->append(sample++, length, weights);
      }
      batch.weights.insert(batch.weights.end(), weights.begin(), weights.end());
      weights.clear();
      lengths.clear();
      values.clear();
    }
  };

  bool peek() {
    holds_sample_ = holds_sample_ || samples_.next(sample_);
    return holds_sample_;
  }

  void consume() {
    holds_sample_ = false;
    ++sample_count_;
  }

  const Scenario& scenario_;
  OrderedSamples samples_;
  std::int64_t skipped_count_;
  std::vector<Column> columns_;
  Sample sample_;
  bool holds_sample_ = false;
  bool ran_out_ = false;
  std::int64_t sample_count_ = 0;
};

}  // namespace

std::unique_ptr<BatchSource> make_file_source(const Scenario& scenario,
                                              std::int64_t skipped_samples) {
  return std::make_unique<FileSource>(scenario, skipped_samples);
}

}  // namespace shardsim::sim
