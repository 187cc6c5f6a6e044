#include <gmock/gmock.h>

#include <algorithm>
#include <limits>
#include <set>
#include <type_traits>

#include "shardsim/core/hash.h"
#include "shardsim/core/random.h"
#include "shardsim/plan/pool_plan.h"
#include "shardsim/plan/replication.h"
#include "shardsim/plan/routing.h"
#include "tests/plan/plan_harness.h"

namespace shardsim::plan_testing {
namespace {

constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

TEST(Slots, NoneIsLostOnAnyWorld) {
  TableConfig table = table_of(4091, 64, RowWise);
  table.managed_collision = {.mch_size = 1021};
  EXPECT_EQ(sizes_of(plan_of(table, {2, 2}), &Shard::zch_slots), (Sizes{1535, 1535}));
  for (std::int32_t world = 1; world <= 128; ++world) {
    const TablePlan plan = plan_of(table, {world, world});
    std::int64_t end = 0;
    for (const Shard& shard : plan.shards) {
      ASSERT_EQ(shard.zch_slots.begin, end);
      ASSERT_LE(shard.zch_slots.size(), shard.rows.size());
      end = shard.zch_slots.end;
    }
    EXPECT_EQ(end, 3070);
    EXPECT_EQ(plan.zch_size, 3070);
  }
}

TEST(SplitRule, IsRightAtTheTopOfTheRange) {
  const SplitRule rule;
  constexpr std::int64_t kHalf = std::int64_t{1} << 62;
  const std::vector<Range> rows = rule.split_rows(kLargest, 2);
  EXPECT_EQ(rows, (std::vector<Range>{{0, kHalf}, {kHalf, kLargest}}));
  EXPECT_EQ(rule.split_slots(kLargest - 1, kLargest, rows).slots,
            (std::vector<Range>{{0, kHalf - 1}, {kHalf - 1, kLargest - 1}}));
  EXPECT_EQ(rule.split_columns(64, kLargest), (std::vector<Range>{{0, 64}}));
}

TEST(SplitRule, AFaultyRulesAnswersReachThePlan) {
  struct Faulty : SplitRule {
    [[nodiscard]] std::vector<Range> split_rows(std::int64_t, std::int32_t) const override {
      return {{0, 4}, {4, 3}};
    }
    [[nodiscard]] SlotSplit split_slots(std::int64_t, std::int64_t,
                                        std::span<const Range>) const override {
      return {99, {{1, 2}}};
    }
  };
  TableConfig table = table_of(10, 4, RowWise);
  EXPECT_EQ(Router(table, plan_of(table, {2, 2}, Faulty())).row_shard_of(9), 1);
  table.managed_collision.emplace();
  const TablePlan plan = plan_of(table, {2, 2}, Faulty());
  EXPECT_EQ(sizes_of(plan, &Shard::rows), (Sizes{4, -1}));
  EXPECT_EQ(sizes_of(plan, &Shard::zch_slots), (Sizes{1, 0}));
  EXPECT_EQ(plan.zch_size, 99);
}

TEST(Placement, RowShardsFollowRanksAndSizes) {
  TableConfig table = table_of(10, 4, RowWise);
  table.ranks = {3, 0, 2};
  EXPECT_EQ(ranks_of(plan_of(table, {4, 2})), table.ranks);
  EXPECT_EQ(sizes_of(plan_of(table, {4, 2}), &Shard::rows), (Sizes{4, 4, 2}));
  table.ranks = {};
  table.row_sizes = {1, 0, 9};
  EXPECT_EQ(ranks_of(plan_of(table, {4, 2})), (Ranks{0, 1, 2}));
  EXPECT_EQ(sizes_of(plan_of(table, {4, 2}), &Shard::rows), table.row_sizes);
  table.row_sizes = {};
  table.row_capacities = {3, 1, 1};
  EXPECT_EQ(sizes_of(plan_of(table, {4, 2}), &Shard::rows), (Sizes{6, 2, 2}));
  table.row_capacities = {kLargest / 3, kLargest / 3, kLargest / 3, 0};
  EXPECT_EQ(sizes_of(plan_of(table, {4, 2}), &Shard::rows), (Sizes{3, 3, 4, 0}));
}

TEST(Placement, AHostsFirstRankStandsForTheHost) {
  TableConfig table = table_of(10, 8, TableRowWise);
  table.ranks = {3};
  EXPECT_EQ(ranks_of(plan_of(table, {6, 3})), (Ranks{3, 4, 5}));
  table.ranks = {5, 3};
  EXPECT_EQ(ranks_of(plan_of(table, {6, 3})), (Ranks{5, 3}));
  table.sharding_type = GridShard;
  table.ranks = {3, 0};
  EXPECT_EQ(ranks_of(plan_of(table, {6, 3})), (Ranks{3, 4, 5, 0, 1, 2}));
  table.row_sizes = {7, 3};
  EXPECT_EQ(ranks_of(plan_of(table, {6, 3})), (Ranks{3, 4, 0, 1}));
  table.row_sizes = {};
  table.ranks = {4, 5, 2, 0};
  EXPECT_EQ(ranks_of(plan_of(table, {6, 3})), table.ranks);
  EXPECT_EQ(plan_of(table, {6, 3}).row_shard_count, 2);
  table.sharding_type = {};
  table.ranks = {3};
  EXPECT_EQ(ranks_of(plan_of(table, {6, 3})), Ranks{3});
}

TEST(Placement, ColumnBlocksAreDealtRoundRobin) {
  TableConfig table = table_of(10, 20, ColumnWise);
  table.min_partition = 4;
  EXPECT_EQ(ranks_of(plan_of(table, {3, 1})), (Ranks{0, 1, 2, 0, 1}));
  table.sharding_type = TableColumnWise;
  EXPECT_EQ(ranks_of(plan_of(table, {4, 2})), (Ranks{0, 1, 0, 1, 0}));
  table.sharding_type = GridShard;
  EXPECT_EQ(ranks_of(plan_of(table, {4, 2})), (Ranks{0, 1, 2, 3, 0, 1, 2, 3, 0, 1}));
  table.sharding_type = ColumnWise;
  table.ranks = {2, 0};
  EXPECT_EQ(ranks_of(plan_of(table, {3, 1})), (Ranks{2, 0, 2, 0, 2}));
  table.min_partition = 0;
  table.ranks = {2, 2, 0, 1};
  EXPECT_EQ(sizes_of(plan_of(table, {3, 1}), &Shard::columns), (Sizes{5, 5, 5, 5}));
  table.ranks = {};
  table.column_sizes = {1, 19};
  EXPECT_EQ(sizes_of(plan_of(table, {3, 1}), &Shard::columns), table.column_sizes);
}

TEST(Placement, OnlyDataParallelTablesLeaveTheShardingGroup) {
  const ShardingPlan plan =
      make_plan({.tables = {table_of(8, 4, RowWise, "a"), table_of(8, 4, DataParallel, "b")},
                 .replication = {.sharding_group_size = 2}},
                {6, 6});
  EXPECT_EQ(ranks_of(plan.tables[0]), (Ranks{0, 1}));
  EXPECT_EQ(ranks_of(plan.tables[1]), (Ranks{0, 1, 2, 3, 4, 5}));
}

TEST(Buckets, ShardsHoldWholeOnes) {
  TableConfig table = table_of(23, 4, RowWise);
  table.managed_collision = mpzch_of(5);
  EXPECT_EQ(sizes_of(plan_of(table, {3, 3}), &Shard::buckets), (Sizes{2, 2, 1}));
  EXPECT_EQ(sizes_of(plan_of(table, {3, 3}), &Shard::rows), (Sizes{9, 9, 5}));
  EXPECT_EQ(plan_of(table, {7, 7}).shards.back().rows, (Range{23, 23}));
  table.row_sizes = {4, 0, 19};
  EXPECT_EQ(sizes_of(plan_of(table, {3, 3}), &Shard::buckets), (Sizes{1, 0, 4}));
  EXPECT_EQ(sizes_of(plan_of(table, {3, 3}), &Shard::zch_slots), table.row_sizes);
  table.row_sizes = {};
  table.row_capacities = {3, 1, 1};
  EXPECT_EQ(sizes_of(plan_of(table, {3, 3}), &Shard::buckets), (Sizes{3, 1, 1}));
  table = table_of(2, 4, RowWise);
  table.managed_collision = mpzch_of(0);
  EXPECT_EQ(sizes_of(plan_of(table, {3, 3}), &Shard::buckets), (Sizes{1, 1, 0}));
}

TEST(Buckets, IdsAreReadAsUnsigned) {
  EXPECT_EQ(bucket_of(7, 10, 4), 2);
  EXPECT_EQ(bucket_of(11, 10, 4), 3);
  EXPECT_EQ(bucket_of(13, 10, 4), 1);
  EXPECT_EQ(bucket_of(-1, 0, 7), 1);
  EXPECT_EQ(bucket_of(kLargest, kLargest, 2), 1);
  EXPECT_EQ(bucket_of(-2, kLargest, 2), 0);
}

/// A row-wise table on `world` ranks, half of the time with uneven or empty shards.
TableConfig random_row_wise(Random random, std::int32_t world) {
  const std::int64_t most_rows = random.at(0).below(4) == 0 ? 5'000'000'029 : 40;
  TableConfig table = table_of(1 + random.at(1).below(most_rows), 4, RowWise);
  if (random.at(2).below(2) == 0) return table;
  for (Rank rank = 0; rank < world; ++rank) {
    table.row_capacities.push_back(random.at(3).at(rank).below(3));
  }
  ++table.row_capacities[random.at(4).below(world)];
  return table;
}

TEST(Router, SendsEveryIdToTheShardThatOwnsIt) {
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    const Random random(seed);
    const auto world = static_cast<std::int32_t>(1 + random.at(0).below(9));
    TableConfig table = random_row_wise(random.at(1), world);
    const std::int64_t row_count = table.num_embeddings;
    const std::int64_t row = random.at(2).below(row_count);
    const auto id = static_cast<std::int64_t>(random.at(3).bits());
    const auto route = [&](std::int64_t routed) {
      const TablePlan plan = plan_of(table, {world, world});
      const IdHome home = Router(table, plan).route(routed);
      return std::pair(plan.shards.at(home.row_shard), home.id);
    };
    const auto [owner, local_row] = route(row);
    ASSERT_TRUE(owner.rows.contains(row)) << seed;
    ASSERT_EQ(owner.rows.begin + local_row, row) << seed;

    table.managed_collision.emplace();
    ASSERT_TRUE(route(id).first.rows.contains(hash_id(id, kRoutingHashSeed) % row_count)) << seed;
    ASSERT_EQ(route(id).second, id);
    const std::int64_t bucket_count = 1 + random.at(4).below(row_count);
    table.managed_collision = mpzch_of(bucket_count);
    const Range bucket = bucket_rows(bucket_of(id, 0, bucket_count), row_count, bucket_count);
    const Range held = route(id).first.rows;
    ASSERT_TRUE(held.contains(bucket.begin) && held.contains(bucket.end - 1)) << seed;
  }
}

template <typename Position>
constexpr bool kIsRouted = requires(Position at, RouteRule rule) {
  rule.home_of(at, nullptr);
};
template <typename Position>
constexpr bool kIsInPool = requires(Position at, PoolPlan pool) {
  pool.home_of(at);
};
template <typename Position>
constexpr bool kIsMadeLocal = requires(Position at) {
  local_row_of(at, Range());
};
template <typename Position>
constexpr bool kHasGroup = requires(Position at) {
  sharding_group_of({}, {}, at);
};
template <typename Position>
constexpr bool kHasReplicas = requires(Position at) {
  replica_group_of({}, {}, at);
};
template <typename Position>
constexpr bool kIsFoundInGroup = requires(Position at) {
  rank_in_sharding_group({}, {}, at);
};

static_assert(kIsRouted<GlobalRow> && !kIsRouted<LocalRow> && !kIsRouted<std::int64_t>);
static_assert(kIsInPool<GlobalRow> && !kIsInPool<LocalRow> && !kIsInPool<WorldRank>);
static_assert(kIsMadeLocal<GlobalRow> && !kIsMadeLocal<LocalRow> && !kIsMadeLocal<std::int64_t>);
static_assert(kHasGroup<WorldRank> && !kHasGroup<GroupRank> && !kHasGroup<Rank>);
static_assert(kHasReplicas<WorldRank> && !kHasReplicas<GroupRank> && !kHasReplicas<Rank>);
static_assert(kIsFoundInGroup<WorldRank> && !kIsFoundInGroup<GroupRank>);
static_assert(!std::is_convertible_v<decltype(RowHome::row), GlobalRow>);
static_assert(!std::is_convertible_v<decltype(RowHome::row), std::int64_t>);
static_assert(!std::is_convertible_v<GroupRank, Rank>);
static_assert(sizeof(RowHome) == sizeof(IdHome) && sizeof(WorldRank) == sizeof(Rank));

TEST(Router, InputRangesSkipShardsWithoutRows) {
  TableConfig table = table_of(10, 4, RowWise);
  table.row_sizes = {0, 9, 0, 1, 0};
  table.managed_collision = {.input_hash_size = 100};
  const Router router(table, plan_of(table, {5, 5}));
  EXPECT_EQ(router.row_shard_of(49), 1);
  EXPECT_EQ(router.row_shard_of(50), 3);
  EXPECT_EQ(router.row_shard_of(100), 1);
}

TEST(Replication, GroupsAreTorchRecs) {
  ReplicationConfig config{.sharding_group_size = 4};
  EXPECT_EQ(sharding_group_of(config, {8, 4}, WorldRank{5}), (Ranks{1, 3, 5, 7}));
  EXPECT_EQ(replica_group_of(config, {8, 4}, WorldRank{5}), (Ranks{4, 5}));
  config.use_inter_host_allreduce = true;
  EXPECT_EQ(sharding_group_of(config, {8, 4}, WorldRank{5}), (Ranks{4, 5, 6, 7}));
  EXPECT_EQ(replica_group_of(config, {8, 4}, WorldRank{5}), (Ranks{1, 5}));
}

bool runs_share_hosts(const ReplicationConfig& config, World world, std::int32_t run) {
  for (Rank rank = 0; rank < world.size; ++rank) {
    const Ranks group = sharding_group_of(config, world, WorldRank{rank});
    const Rank position = to_underlying(rank_in_sharding_group(config, world, WorldRank{rank}));
    EXPECT_EQ(group[position], rank);
    if (group[position - position % run] / world.local_size != rank / world.local_size)
      return false;
  }
  return true;
}

TEST(Replication, AGroupsHostIsTheLongestRunThatSharesOne) {
  constexpr std::int32_t kWorld = 24;
  const std::set<std::int32_t> divisors{1, 2, 3, 4, 6, 8, 12, 24};
  for (const std::int32_t local : divisors) {
    for (const std::int32_t size : divisors) {
      for (const bool inter_host : {false, true}) {
        const ReplicationConfig config{size, 1, inter_host};
        std::int32_t run = size;
        while (size % run != 0 || !runs_share_hosts(config, {kWorld, local}, run)) --run;
        const World shape = sharding_group_shape(config, {kWorld, local});
        EXPECT_EQ(std::pair(shape.size, shape.local_size), std::pair(size, run)) << local;
      }
    }
  }
}

}  // namespace
}  // namespace shardsim::plan_testing
