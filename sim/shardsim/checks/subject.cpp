#include "shardsim/checks/subject.h"

namespace shardsim::sim::checks {

Subject subject_of(const Scenario& scenario) {
  EmbeddingsConfig config = embeddings_of(scenario);
  const oracle::Replication replication(config.replication, scenario.world_size);
  Subject subject{.config = std::move(config),
                  .replication = replication,
                  .local_world_size = world_of(scenario).local_size};
  subject.lookups = lookups_of(subject.config.tables);
  for (std::int32_t lookup = 0; lookup < count_of(subject.lookups); ++lookup) {
    if (subject.lookups[lookup].feature_index == 0) subject.first_lookups.push_back(lookup);
  }
  subject.first_lookups.push_back(static_cast<std::int32_t>(subject.lookups.size()));
  subject.differences.resize(subject.config.tables.size());
  return subject;
}

}  // namespace shardsim::sim::checks
