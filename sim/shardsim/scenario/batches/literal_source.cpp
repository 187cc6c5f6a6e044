#include <map>
#include <utility>

#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

class LiteralSource final : public BatchSource {
 public:
  explicit LiteralSource(const Scenario& scenario)
      : scenario_(scenario),
        features_(input_features_of(scenario)),
        weighted_(has_weighted_table(scenario)) {
    for (const LiteralBatch& batch : scenario.batches) batches_[{batch.step, batch.rank}] = &batch;
  }

  JaggedBatch deal(std::int64_t step, Rank rank, std::int64_t /*first_sample*/) override {
    const LiteralBatch none;
    const auto found = batches_.find({step, rank});
    const LiteralBatch& given = found == batches_.end() ? none : *found->second;
    const LiteralFeature left_out{
        .bags = std::vector<std::vector<std::int64_t>>(sample_count_of(given))};
    JaggedBatch batch;
    for (const InputFeature& feature : features_) {
      const auto named = given.features.find(feature.name);
      const LiteralFeature& literal = named == given.features.end() ? left_out : named->second;
      batch.add(feature.name, literal.bags, literal.weights, literal.inverse_indices);
    }
    batch.weights.resize(weighted_ ? batch.values.size() : 0, 1.0F);
    return batch;
  }

  [[nodiscard]] std::vector<std::string> warnings() const override {
    if (scenario_.data.paths.empty()) return {};
    return {"the data file is not read: the scenario's literal batches replace it"};
  }

 private:
  const Scenario& scenario_;
  std::vector<InputFeature> features_;
  bool weighted_;
  std::map<std::pair<std::int64_t, Rank>, const LiteralBatch*> batches_;
};

}  // namespace

std::unique_ptr<BatchSource> make_literal_source(const Scenario& scenario) {
  return std::make_unique<LiteralSource>(scenario);
}

}  // namespace shardsim::sim
