#include "shardsim/scenario/batches/pool_traffic.h"

#include "shardsim/core/random.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim {
namespace {

enum class PoolDraw : std::uint8_t { Candidates, Updated, LookedUp, Entries };

std::int64_t pool_samples_of(const Scenario& scenario, std::int64_t step, Rank rank) {
  if (scenario.batches.empty()) return batch_size_of(scenario, rank);
  for (const LiteralBatch& batch : scenario.batches) {
    if (batch.step == step && batch.rank == rank) return sample_count_of(batch);
  }
  return 0;
}

float pool_value(Random random) { return static_cast<float>(2 * random.unit() - 1); }

void draw_pool_bags(const PoolConfig& pool, Random random, std::int64_t count, JaggedBatch& batch) {
  for (const PoolFeature& feature : pool.feature_max_lengths) {
    std::vector<std::vector<std::int64_t>> bags(count);
    std::vector<std::vector<float>> weights(pool.weighted ? count : 0);
    for (std::int64_t sample = 0; sample < count; ++sample) {
      const Random bag = random.at(batch.keys.size()).at(sample);
      for (std::int64_t i = bag.below(feature.max_length + 1); i > 0; --i) {
        bags[sample].push_back(static_cast<std::int64_t>(bag.at(i).bits()));
        if (pool.weighted) weights[sample].push_back(pool_value(bag.at(-i)));
      }
    }
    batch.add(feature.name, bags, weights);
  }
}

}  // namespace

PoolTraffic draw_pool_traffic(const Scenario& scenario, std::size_t pool, std::int64_t step,
                              Rank rank) {
  const PoolConfig& config = scenario.pools[pool];
  const std::int64_t count = pool_samples_of(scenario, step, rank);
  const Random root = Random(scenario.seed).at(Purpose::Pools).at(pool);
  const auto draws = [&](PoolDraw draw) { return root.at(draw).at(step).at(rank); };
  const std::int64_t candidate_count =
      2 * (pool_samples_of(scenario, 0, 0) + 1) * scenario.world_size;
  const auto id_of = [&](Random random) {
    return root.at(PoolDraw::Candidates).at(random.below(candidate_count)).below(config.pool_size);
  };

  PoolTraffic traffic;
  for (std::int64_t sample = 0; sample < count; ++sample) {
    traffic.updated_ids.push_back(id_of(draws(PoolDraw::Updated).at(sample)));
    traffic.looked_up_ids.push_back(id_of(draws(PoolDraw::LookedUp).at(sample)));
  }
  const Random entries = draws(PoolDraw::Entries);
  for (std::int64_t i = 0; i < count * config.dim; ++i)
    traffic.values.push_back(pool_value(entries.at(i)));
  draw_pool_bags(config, entries, count, traffic.bags);
  return traffic;
}

}  // namespace shardsim::sim
