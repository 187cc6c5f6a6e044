#include <gmock/gmock.h>

#include <map>

#include "shardsim/core/error.h"
#include "shardsim/plan/routing.h"
#include "tests/collision/remap_harness.h"

namespace shardsim::remap_testing {
namespace {

using testing::ElementsAre;

constexpr EvictionPolicy kNoPolicy = EvictionPolicy::None;

TableConfig hashed_table(std::int64_t row_count) {
  return collision_table(row_count, {.kind = CollisionKind::Hash, .eviction_policy = kNoPolicy});
}

std::map<std::int64_t, std::int64_t> owners_by_row(const Remapper& remapper) {
  std::map<std::int64_t, std::int64_t> owners;
  for (const Resident& resident : remapper.residents()) owners[resident.row] = resident.id;
  return owners;
}

TEST(RemapCounts, AreWhatTheResidentsBeforeAndAfterEachStepShow) {
  const std::vector<ManagedCollisionConfig> configs = {
      {.kind = CollisionKind::Hash, .eviction_policy = kNoPolicy},
      {.eviction_interval = 1},
      {.eviction_policy = EvictionPolicy::Lru, .mch_size = 5, .eviction_interval = 3},
      {.eviction_policy = EvictionPolicy::DistanceLfu, .history = CollisionHistory::FirstBatch},
      {.kind = CollisionKind::Mpzch, .eviction_policy = EvictionPolicy::Lru, .max_probe = 3},
      {.kind = CollisionKind::Mpzch,
       .eviction_policy = EvictionPolicy::SingleTtl,
       .disable_fallback = true},
  };
  for (const ManagedCollisionConfig& config : configs) {
    TableConfig table = collision_table(17, config);
    table.feature_names = {"a_readonly", "b"};
    ShardUnderTest shard(table);
    RemapCounts sum;
    for (std::int64_t step = 0; step < 60; ++step) {
      const std::vector<Ids> ids = {skewed_ids(Random(1).at(step), 9, 60),
                                    skewed_ids(Random(2).at(step), 20, 60)};
      const auto before = owners_by_row(*shard.remapper);
      const Remapped remapped = shard.step(ids, {.training = step % 5 != 4, .clock = step});
      const auto after = owners_by_row(*shard.remapper);

      const std::int64_t reserved = config.kind == CollisionKind::Mch ? 1 : 0;
      RemapCounts expected{
          .inserts = count_of(after) - count_of(before),
          .empty_slots = shard.remapper->slot_count() - reserved - count_of(after)};
      for (const auto& [row, id] : before) expected.evictions += after.at(row) != id ? 1 : 0;
      for (std::size_t feature = 0; feature < ids.size(); ++feature) {
        for (std::size_t i = 0; i < ids[feature].size(); ++i) {
          const std::int64_t row = remapped.rows[feature][i];
          ++expected.ids;
          // An id that MPZCH has just evicted may fall back on its old row, which is no hit.
          if (!after.contains(row) || after.at(row) != ids[feature][i]) {
            ++expected.misses;
          } else if (before.contains(row) && before.at(row) == ids[feature][i]) {
            ++expected.hits;
          }
        }
      }
      ASSERT_EQ(shard.remapper->last_counts(), expected)
          << "config " << &config - configs.data() << ", step " << step;
      sum += expected;
    }
    EXPECT_GT(sum.hits, 0);
    EXPECT_GT(sum.misses, 0);
    EXPECT_EQ(sum.evictions > 0, config.kind != CollisionKind::Hash);
  }
}

TEST(PlainHash, CountsAsTorchRecsBenchmarkDoes) {
  ShardUnderTest shard(hashed_table(4));
  const auto counts_after = [&](const Ids& ids) {
    shard.train(ids);
    const RemapCounts counts = shard.remapper->last_counts();
    return Ids{counts.hits, counts.inserts, counts.collisions()};
  };
  EXPECT_THAT(counts_after({1, 1, 2, 6}), ElementsAre(0, 2, 2));
  EXPECT_THAT(counts_after({1, 2, 6, 3}), ElementsAre(2, 1, 1));
}

TEST(PlainHash, TakesTheUnsignedRemainderAndResetsNothing) {
  ShardUnderTest last(hashed_table(10), 2, 1);
  // -1 is 18446744073709551615, and the least id 9223372036854775808.
  const Remapped remapped = last.step({{7, 17, -1, INT64_MIN}});
  EXPECT_THAT(remapped.rows[0], ElementsAre(2, 2, 0, 3));
  EXPECT_THAT(remapped.reset, ElementsAre());
  EXPECT_EQ(Router(hashed_table(10), last.plan).row_shard_of(-1), 1);
  EXPECT_THROW(last.train({14}), ShapeError);
}

TEST(PlainHash, FitsEachResidentToTheRowThatItHad) {
  const ShardUnderTest last(hashed_table(10), 2, 1);
  const FittedResidents fitted =
      fit_residents(hashed_table(10), last.plan, last.shard, {{17, 7}, {5, 5}}, 0);
  EXPECT_THAT(fitted.residents, ElementsAre(Resident{5, 0}, Resident{17, 2}));
  EXPECT_THAT(fitted.dropped, ElementsAre());
}

TEST(PlainHash, RefusesRunsOfTheWrongShape) {
  ShardUnderTest shard(hashed_table(10));
  const std::vector<std::int64_t> ids{1, 2};
  std::vector<std::int64_t> rows(3);
  EXPECT_THROW((void)shard.remapper->remap({}, {{{0, ids, rows}}}), ShapeError);
  EXPECT_THROW(shard.step({ids, ids}), ShapeError);
}

TEST(PlainHash, RefusesImpossibleStateAndKeepsItsOwn) {
  ShardUnderTest shard(hashed_table(10), 2, 0);
  shard.train({3, 13, 24});
  const RemapperState state = shard.remapper->export_state();
  EXPECT_THAT(state.residents, ElementsAre(Resident{3, 3}, Resident{24, 4}));
  for (const RemapperState& bad :
       {RemapperState{{{3, 4}}}, RemapperState{{{7, 7}}}, RemapperState{{{3, 3}, {13, 3}}},
        RemapperState{.step_count = 1}}) {
    EXPECT_THROW(shard.remapper->import_state(bad), InputError);
  }
  EXPECT_EQ(shard.remapper->export_state(), state);
}

TEST(PlainHash, RefusesTheKeysOfTheOtherKinds) {
  const auto refused_key = [](ManagedCollisionConfig config) -> std::string {
    config.kind = CollisionKind::Hash;
    try {
      const ShardUnderTest shard(collision_table(10, config));
      return "none";
    } catch (const ConfigError& error) {
      return error.key().substr(error.key().rfind('.') + 1);
    }
  };
  EXPECT_EQ(refused_key({.eviction_policy = EvictionPolicy::Lru}), "eviction_policy");
  EXPECT_EQ(refused_key({.eviction_policy = kNoPolicy, .input_hash_size = 5}), "input_hash_size");
  EXPECT_EQ(refused_key({.eviction_policy = kNoPolicy, .mch_size = 5}), "mch_size");
  EXPECT_EQ(refused_key({.eviction_policy = kNoPolicy, .max_probe = 5}), "max_probe");
}

}  // namespace
}  // namespace shardsim::remap_testing
