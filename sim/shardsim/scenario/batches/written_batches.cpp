#include "shardsim/scenario/batches/written_batches.h"

#include <algorithm>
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

}  // namespace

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
