#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "shardsim/collision/remapper.h"
#include "shardsim/core/random.h"
#include "shardsim/plan/planner.h"

namespace shardsim::remap_testing {

using Ids = std::vector<std::int64_t>;

struct Remapped {
  std::vector<Ids> rows;  ///< Per feature.
  Ids reset;

  friend bool operator==(const Remapped&, const Remapped&) = default;
};

inline TableConfig collision_table(std::int64_t row_count, ManagedCollisionConfig collision) {
  return {.name = "t",
          .num_embeddings = row_count,
          .embedding_dim = 4,
          .managed_collision = std::move(collision),
          .sharding_type = ShardingType::RowWise};
}

/// The remapper of one shard of a row-wise table.
struct ShardUnderTest {
  explicit ShardUnderTest(const TableConfig& table, std::int32_t world_size = 1, Rank rank = 0)
      : plan(make_plan({.tables = {table}}, {world_size, world_size}).tables[0]),
        shard(plan.shards[rank]),
        remapper(make_remapper(kSeed, table, plan, shard)) {}

  Remapped step(const std::vector<Ids>& features, const StepInfo& info = {}) {
    Remapped result{.rows = features};
    std::vector<RemapRun> runs;
    for (std::int32_t f = 0; f < count_of(features); ++f) {
      // Two runs for each feature, as if from two ranks.
      const std::size_t half = features[f].size() / 2;
      const std::span<const std::int64_t> ids = features[f];
      const std::span<std::int64_t> rows = result.rows[f];
      runs.push_back({f, ids.first(half), rows.first(half)});
      runs.push_back({f, ids.subspan(half), rows.subspan(half)});
    }
    result.reset = remapper->remap(info, runs);
    return result;
  }

  Ids train(const Ids& ids, std::int64_t clock = 0) {
    return step({ids}, {.clock = clock}).rows[0];
  }
  Ids evaluate(const Ids& ids) { return step({ids}, {.training = false}).rows[0]; }

  static constexpr std::uint64_t kSeed = 7;
  TablePlan plan;
  Shard shard;
  std::unique_ptr<Remapper> remapper;
};

/// Up to `most` ids out of `universe`, skewed so that some repeat, with both signs.
inline Ids skewed_ids(Random random, std::int64_t most, std::int64_t universe) {
  Ids ids(random.below(most + 1));
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::int64_t k = random.at(i).at(0).below(random.at(i).at(1).below(universe) + 1);
    ids[i] = k % 3 == 0 ? k : static_cast<std::int64_t>(Random(k).bits());
  }
  return ids;
}

}  // namespace shardsim::remap_testing
