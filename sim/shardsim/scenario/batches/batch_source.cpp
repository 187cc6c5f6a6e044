#include "shardsim/scenario/batches/batch_source.h"

#include <algorithm>
#include <array>
#include <map>

#include "shardsim/core/hash.h"
#include "shardsim/core/lookup.h"

namespace shardsim::sim {

std::vector<InputFeature> input_features_of(const Scenario& scenario) {
  std::vector<InputFeature> features;
  std::map<std::string, std::size_t> positions;
  for (const Lookup& lookup : lookups_of(scenario.embeddings.tables)) {
    const std::size_t position = positions.emplace(lookup.feature, features.size()).first->second;
    if (position == features.size()) features.push_back({.name = lookup.feature});
    features[position].tables.push_back(lookup.table);
    if (scenario.embeddings.tables[lookup.table].weighted) features[position].weighted = true;
  }
  return features;
}

bool has_weighted_table(const Scenario& scenario) {
  return std::ranges::any_of(scenario.embeddings.tables, &TableConfig::weighted);
}

SyntheticBags synthetic_bags_of(const Scenario& scenario, std::size_t table) {
  return table < scenario.data.tables.size() ? scenario.data.tables[table] : SyntheticBags();
}

std::int64_t sample_count_of(const LiteralFeature& feature) {
  return feature.inverse_indices.empty() ? count_of(feature.bags)
                                         : count_of(feature.inverse_indices);
}

std::int64_t sample_count_of(const LiteralBatch& batch) {
  return batch.features.empty() ? 0 : sample_count_of(batch.features.begin()->second);
}

IdWeightSource::IdWeightSource(const Scenario& scenario, const InputFeature& feature)
    : random_(Random(scenario.seed).at(Purpose::IdWeights).at(hash_text(feature.name))),
      carried_(has_weighted_table(scenario)),
      drawn_(feature.weighted),
      exact_(scenario.arithmetic == Arithmetic::Exact) {}

void IdWeightSource::append(std::int64_t bag, std::int64_t length,
                            std::vector<float>& weights) const {
  if (!carried_) return;
  if (!drawn_) return weights.resize(weights.size() + length, 1.0F);
  // Never 0, which would hide a lost id.
  constexpr std::array kDyadic = {-1.0F, -0.5F, 0.5F, 1.0F, 1.5F, 2.0F};
  const Random of_bag = random_.at(bag);
  for (std::int64_t i = 0; i < length; ++i) {
    const Random draw = of_bag.at(i);
    weights.push_back(exact_ ? kDyadic[draw.below(kDyadic.size())]
                             : static_cast<float>(3 * draw.unit() - 1));
  }
}

}  // namespace shardsim::sim
