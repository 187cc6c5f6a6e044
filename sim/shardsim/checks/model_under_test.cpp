#include "shardsim/checks/model_under_test.h"

namespace shardsim::sim::checks {

ModelUnderTest model_under_test(const Scenario& scenario) {
  EmbeddingsConfig config = embeddings_of(scenario);
  const oracle::Replication replication(config.replication, scenario.world_size);
  ModelUnderTest tested{.config = std::move(config),
                        .replication = replication,
                        .local_world_size = world_of(scenario).local_size};
  tested.lookups = lookups_of(tested.config.tables);
  for (std::int32_t lookup = 0; lookup < count_of(tested.lookups); ++lookup) {
    if (tested.lookups[lookup].feature_index == 0) tested.first_lookups.push_back(lookup);
  }
  tested.first_lookups.push_back(static_cast<std::int32_t>(tested.lookups.size()));
  tested.differences.resize(tested.config.tables.size());
  return tested;
}

}  // namespace shardsim::sim::checks
