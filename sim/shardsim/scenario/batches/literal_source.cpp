#include <algorithm>
#include <map>
#include <utility>

#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

std::map<std::string, LiteralFeature> written_features(const JaggedBatch& batch) {
  std::map<std::string, LiteralFeature> features;
  auto length = batch.lengths.begin();
  std::int64_t first = 0;
  for (std::size_t key = 0; key < batch.keys.size(); ++key) {
    LiteralFeature& feature = features[batch.keys[key]];
    feature.inverse_indices = batch.inverse_indices[key];
    for (std::int64_t bag = 0; bag < batch.stride_per_key[key]; ++bag) {
      const std::int64_t end = first + *length++;
      feature.bags.emplace_back(batch.values.begin() + first, batch.values.begin() + end);
      if (!batch.weights.empty()) {
        feature.weights.emplace_back(batch.weights.begin() + first, batch.weights.begin() + end);
      }
      first = end;
    }
  }
  return features;
}

std::int32_t ranks_in_step(const Scenario& scenario, std::int64_t step) {
  const auto& checkpoint = scenario.checkpoint;
  if (!checkpoint || checkpoint->world_size == 0 || step <= checkpoint->after_step)
    return scenario.world_size;
  return std::min(scenario.world_size, checkpoint->world_size);
}

class LiteralSource final : public BatchSource {
 public:
  explicit LiteralSource(const Scenario& scenario)
      : scenario_(scenario),
        features_(input_features_of(scenario)),
        weighted_(has_weighted_table(scenario)) {
    for (const LiteralBatch& batch : scenario.batches) batches_[{batch.step, batch.rank}] = &batch;
  }

  JaggedBatch next_batch(std::int64_t step, Rank rank, std::int64_t /*first_sample*/) override {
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

void write_out_batches(Scenario& scenario) {
  const std::vector<InputFeature> features = input_features_of(scenario);
  Scenario plain = scenario;
  plain.data.shuffle_keys = false;
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(plain);
  std::vector<LiteralBatch> batches;
  while (const std::optional<StepInputs> step = loader->next()) {
    for (Rank rank = 0; rank < ranks_in_step(scenario, step->info.step); ++rank) {
      LiteralBatch batch{step->info.step, rank, written_features(step->ranks[rank].features)};
      for (const InputFeature& feature : features) {
        if (!feature.weighted) batch.features[feature.name].weights.clear();
      }
      batches.push_back(std::move(batch));
    }
  }
  // What the data implied has to be said now.
  const EmbeddingsConfig config = embeddings_of(scenario);
  for (std::size_t i = 0; i < config.tables.size(); ++i) {
    scenario.embeddings.tables[i].bounds_check = config.tables[i].bounds_check;
  }
  scenario.batches = std::move(batches);
  scenario.data = {.shuffle_keys = scenario.data.shuffle_keys};
  scenario.locations.clear();
}

}  // namespace shardsim::sim
