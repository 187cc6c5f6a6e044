#include "shardsim/fuzz/generate/work_limit.h"

#include <algorithm>

#include "shardsim/plan/replication.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kOrdinarySize = 9;

std::int64_t most_copies_of(const Scenario& scenario, const TableConfig& table) {
  // The planner may choose data-parallel.
  if (table.sharding_type.value_or(ShardingType::DataParallel) == ShardingType::DataParallel) {
    return scenario.world_size;
  }
  return count_of(replica_group_of(scenario.embeddings.replication, world_of(scenario), 0));
}

std::int64_t& largest_size_of(Scenario& scenario) {
  std::int64_t* largest = &scenario.steps;
  const auto consider = [&](std::int64_t& size) { largest = size > *largest ? &size : largest; };
  std::ranges::for_each(scenario.batch_sizes, consider);
  for (SyntheticBags& bags : scenario.data.tables) consider(bags.max_length);
  return *largest;
}

}  // namespace

std::int64_t work_of(const Scenario& scenario) {
  std::int64_t per_sample = 0;
  for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
    const TableConfig& table = scenario.embeddings.tables[i];
    per_sample += count_of(table.feature_names) * scenario.data.tables[i].max_length *
                  table.embedding_dim * most_copies_of(scenario, table);
  }
  return per_sample * std::ranges::max(scenario.batch_sizes) * scenario.world_size * scenario.steps;
}

void limit_work(Scenario& scenario) {
  while (work_of(scenario) > kMostGeneratedWork) {
    std::int64_t& size = largest_size_of(scenario);
    if (size <= kOrdinarySize) break;
    size /= 2;
  }
  for (SyntheticBags& bags : scenario.data.tables) {
    bags.min_length = std::min(bags.min_length, bags.max_length);
  }
  std::erase_if(scenario.eval_steps, [&](std::int64_t step) { return step >= scenario.steps; });
}

}  // namespace shardsim::sim
