#include <fmt/core.h>

#include "shardsim/data/ordered_samples.h"
#include "shardsim/data/text.h"
#include "shardsim/scenario/batch_source.h"
#include "shardsim/scenario/data_file.h"

namespace shardsim::sim {
namespace {

class FileSource final : public BatchSource {
 public:
  FileSource(const Scenario& scenario, std::int64_t skipped_samples)
      : scenario_(scenario), samples_(open_data_file(scenario), scenario.data.sort_by) {
    for (const DealtFeature& feature : dealt_features_of(scenario)) {
      columns_.push_back({feature.name, IdWeightSource(scenario, feature)});
    }
    if (!peek()) {
      throw InputError("the file has a header but no samples", "Give a file with rows in it.",
                       {escape_controls(scenario.data.path)});
    }
    while (sample_count_ < skipped_samples && !exhausted()) consume();
  }

  JaggedBatch deal(std::int64_t /*step*/, Rank rank, std::int64_t first_sample) override {
    JaggedBatch batch;
    for (; batch.stride < batch_size_of(scenario_, rank) && !exhausted(); ++batch.stride) {
      for (std::size_t i = 0; i < columns_.size(); ++i) columns_[i].append(sample_.bags[i]);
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
    if (ran_out_) {
      warnings.push_back(fmt::format("{} ran out after {} samples, so the run stops short",
                                     escape_controls(scenario_.data.path), sample_count_));
    }
    return warnings;
  }

 private:
  /// Gathers one feature, since a file is laid out by sample and a batch by feature.
  struct Column {
    std::string name;
    IdWeightSource weights;
    std::vector<std::int32_t> lengths;
    std::vector<std::int64_t> values;

    void append(const std::vector<std::int64_t>& bag) {
      lengths.push_back(static_cast<std::int32_t>(bag.size()));
      values.insert(values.end(), bag.begin(), bag.end());
    }

    void move_to(JaggedBatch& batch, std::int64_t sample) {
      batch.keys.push_back(name);
      batch.stride_per_key.push_back(batch.stride);
      batch.inverse_indices.emplace_back();
      batch.lengths.insert(batch.lengths.end(), lengths.begin(), lengths.end());
      batch.values.insert(batch.values.end(), values.begin(), values.end());
      for (const std::int32_t length : lengths) weights.append(sample++, length, batch.weights);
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
