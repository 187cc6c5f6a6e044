#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "shardsim/core/error.h"
#include "shardsim/core/names.h"
#include "shardsim/core/random.h"
#include "shardsim/plan/estimate.h"
#include "tests/plan/plan_harness.h"

namespace shardsim::plan_testing {
namespace {

constexpr std::int64_t kGib = std::int64_t{1} << 30;
const std::vector<ShardingType> kAllTypes = values_of<ShardingType>();

std::int64_t log_uniform(Random random, double most) {
  return static_cast<std::int64_t>(std::pow(most, random.unit()));
}

EmbeddingsConfig random_model(Random random, std::int64_t table_count) {
  EmbeddingsConfig config{.topology = {.reserved_fraction = 0}};
  for (std::int64_t i = 0; i < table_count; ++i) {
    const Random draw = random.at(i);
    TableConfig table =
        table_of(log_uniform(draw.at(0), 1e8), 16 << draw.at(1).below(5), {}, std::to_string(i));
    table.pooling_factor = static_cast<double>(log_uniform(draw.at(2), 200));
    table.pooling = draw.at(3).below(6) == 0 ? Pooling::None : Pooling::Sum;
    table.optimizer.type = static_cast<OptimizerType>(draw.at(4).below(4));
    config.tables.push_back(table);
  }
  return config;
}

World random_world(Random random) {
  const auto local = static_cast<std::int32_t>(1 + random.at(0).below(4));
  return {local * static_cast<std::int32_t>(1 + random.at(1).below(3)), local};
}

PlanEstimate estimate_of(const EmbeddingsConfig& config, World world) {
  return estimate_plan(config, make_plan(config, world));
}

std::int64_t fullest_device(const PlanEstimate& estimate) {
  return std::ranges::max(estimate.ranks, {}, &Load::device_bytes).device_bytes;
}

EmbeddingsConfig uniform(EmbeddingsConfig config, ShardingType type) {
  for (TableConfig& table : config.tables) table.sharding_type = type;
  return config;
}

std::optional<ConfigError> planning_error(const EmbeddingsConfig& config, World world) {
  try {
    (void)make_plan(config, world);
  } catch (const ConfigError& error) {
    return error;
  }
  return std::nullopt;
}

void expect_well_formed(const TablePlan& plan, World world) {
  std::int64_t area = 0;
  std::set<Rank> block_ranks;
  std::set<Rank> hosts;
  for (std::int64_t i = 0; i < count_of(plan.shards); ++i) {
    const Shard& shard = plan.shards[i];
    area += shard.rows.size() * shard.columns.size();
    if (i % plan.row_shard_count == 0) block_ranks.clear();
    if (block_ranks.empty() && plan.sharding_type != TableColumnWise) hosts.clear();
    EXPECT_TRUE(shard.rank >= 0 && shard.rank < world.size);
    EXPECT_TRUE(block_ranks.insert(shard.rank).second);
    hosts.insert(shard.rank / world.local_size);
    EXPECT_TRUE(hosts.size() == 1 || plan.sharding_type == RowWise);
  }
  const std::int64_t copies = plan.sharding_type == DataParallel ? world.size : 1;
  EXPECT_EQ(area, copies * plan.row_count * plan.column_count);
}

TEST(Planner, HonoursConstraints) {
  std::set<ShardingType> chosen;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const Random random(seed);
    const World world = random_world(random.at(0));
    EmbeddingsConfig config = random_model(random.at(1), 6);
    const auto any_type = [&](int i) {
      return kAllTypes[random.at(2).at(i).below(count_of(kAllTypes))];
    };
    config.tables[0].sharding_type = any_type(0);
    config.tables[1].ranks = {world.size - 1};
    config.tables[2].sharding_types = {any_type(1)};
    if (any_type(2) != any_type(1)) config.tables[2].sharding_types.push_back(any_type(2));
    config.tables[3].min_partition = 16;
    config.tables[4].managed_collision.emplace();
    const ShardingPlan plan = make_plan(config, world);
    EXPECT_EQ(plan.tables[0].sharding_type, any_type(0));
    EXPECT_EQ(ranks_of(plan.tables[1]), config.tables[1].ranks);
    EXPECT_THAT(config.tables[2].sharding_types, testing::Contains(plan.tables[2].sharding_type));
    EXPECT_GE(plan.tables[3].shards[0].columns.size(), 16);
    EXPECT_NE(plan.tables[4].sharding_type, DataParallel);
    for (const TablePlan& table : plan.tables) expect_well_formed(table, world);
    for (std::size_t i = 3; i < 6; ++i) chosen.insert(plan.tables[i].sharding_type);
  }
  EXPECT_GE(chosen.size(), 6);
}

TEST(Planner, IsNoSlowerThanAnyUniformPlan) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    const Random random(seed);
    const World world = random_world(random.at(0));
    const EmbeddingsConfig config = random_model(random.at(1), 1 + random.at(2).below(12));
    const double planned = estimate_of(config, world).step_milliseconds();
    for (const ShardingType type : kAllTypes) {
      // The same loads added in another order can differ in the last bits.
      EXPECT_LE(planned,
                estimate_of(uniform(config, type), world).step_milliseconds() * (1 + 1e-12))
          << "seed " << seed;
    }
  }
}

TEST(Planner, FitsWhereverAUniformPlanDoesAndNeverExceedsMemory) {
  int squeezed_count = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const Random random(seed);
    const World world = random_world(random.at(0));
    EmbeddingsConfig config = random_model(random.at(1), 1 + random.at(2).below(10));
    const std::int64_t unlimited = fullest_device(estimate_of(config, world));
    std::int64_t least = unlimited;
    for (const ShardingType type : kAllTypes) {
      least = std::min(least, fullest_device(estimate_of(uniform(config, type), world)));
    }
    squeezed_count += least < unlimited ? 1 : 0;
    config.topology.hbm_bytes = least;
    EXPECT_LE(fullest_device(estimate_of(config, world)), least) << "seed " << seed;
    config.topology.hbm_bytes = least / world.size - 1;
    EXPECT_TRUE(planning_error(config, world)) << "seed " << seed;
  }
  EXPECT_GT(squeezed_count, 20);
}

/// Every type on every rank, pair of ranks or host of a world of 2 × 2, as explicit tables.
std::vector<TableConfig> explicit_variants(const TableConfig& open) {
  std::vector<TableConfig> variants;
  const auto add = [&](ShardingType type, Ranks ranks) {
    variants.push_back(open);
    variants.back().sharding_type = type;
    variants.back().ranks = std::move(ranks);
  };
  add(DataParallel, {});
  add(RowWise, {});
  add(TableRowWise, {0});
  add(TableRowWise, {2});
  const bool two_blocks = open.embedding_dim == 256;
  if (two_blocks) add(GridShard, {0, 2});
  for (Rank rank = 0; rank < 4; ++rank) {
    add(TableWise, {rank});
    for (Rank other = 0; two_blocks && other < rank; ++other) add(ColumnWise, {other, rank});
  }
  return variants;
}

/// The least step time of all plans that fit, from each table's load on each rank.
double brute_force(const std::vector<std::vector<PlanEstimate>>& tables, std::size_t next,
                   const PlanEstimate& so_far, std::int64_t limit) {
  if (fullest_device(so_far) > limit) return HUGE_VAL;
  if (next == tables.size()) return so_far.step_milliseconds();
  double best = HUGE_VAL;
  for (const PlanEstimate& variant : tables[next]) {
    PlanEstimate sum = so_far;
    for (std::size_t rank = 0; rank < 4; ++rank) sum.ranks[rank] += variant.ranks[rank];
    best = std::min(best, brute_force(tables, next + 1, sum, limit));
  }
  return best;
}

TEST(Planner, IsWithinATenthOfBruteForce) {
  constexpr World kWorld{4, 2};
  for (std::uint64_t seed = 320; seed < 360; ++seed) {
    EmbeddingsConfig config = random_model(Random(seed), 4);
    std::vector<std::vector<PlanEstimate>> tables;
    for (const TableConfig& table : config.tables) {
      tables.emplace_back();
      for (const TableConfig& variant : explicit_variants(table)) {
        tables.back().push_back(estimate_of({.tables = {variant}}, kWorld));
      }
    }
    const std::int64_t limit = fullest_device(estimate_of(uniform(config, RowWise), kWorld)) *
                               (seed % 2 == 0 ? 99 : 11) / 10;
    config.topology.hbm_bytes = limit;
    const double best = brute_force(tables, 0, {.ranks = std::vector<Load>(4)}, limit);
    const double planned = estimate_of(config, kWorld).step_milliseconds();
    EXPECT_LE(planned, 1.1 * best) << "seed " << seed;
    EXPECT_GE(planned, best * (1 - 1e-12)) << "seed " << seed;
  }
}

TEST(Planner, CountsTheLoadOfExplicitTables) {
  EmbeddingsConfig config{
      .tables = {table_of(1000, 64, TableWise, "open"), table_of(1000, 64, RowWise, "pinned")}};
  config.tables[1].ranks = {0, 1, 3};
  EXPECT_EQ(ranks_of(make_plan(config, {4, 4}).tables[0]), Ranks{2});
}

TEST(Planner, PacksTightlyWhenSpreadingWouldNotFit) {
  EmbeddingsConfig config{.topology = {.hbm_bytes = 6 * kGib + kGib / 8, .reserved_fraction = 0}};
  for (const std::int64_t gib : {3, 3, 2, 2, 2}) {
    config.tables.push_back(
        table_of(gib * kGib / 256, 64, TableWise, std::to_string(config.tables.size())));
  }
  const ShardingPlan plan = make_plan(config, {2, 2});
  EXPECT_EQ(ranks_of(plan.tables[0]), ranks_of(plan.tables[1]));
}

TEST(Planner, CopiesOnlyTinyTablesToEveryRank) {
  EXPECT_EQ(plan_of(table_of(10, 64), {8, 4}).sharding_type, DataParallel);
  EXPECT_NE(plan_of(table_of(1'000'000, 64), {8, 4}).sharding_type, DataParallel);
  EXPECT_EQ(plan_of(table_of(4091, 64), {1, 1}).sharding_type, TableWise);
}

TEST(Planner, IgnoresWhetherAKernelIsFusedOrDense) {
  EmbeddingsConfig config = random_model(Random(1), 12);
  const ShardingPlan fused = make_plan(config, {6, 3});
  for (std::size_t i = 0; i < 12; i += 2) config.tables[i].compute_kernel = ComputeKernel::Dense;
  const ShardingPlan mixed = make_plan(config, {6, 3});
  for (std::size_t i = 0; i < 12; ++i) {
    EXPECT_EQ(mixed.tables[i].sharding_type, fused.tables[i].sharding_type);
    EXPECT_EQ(mixed.tables[i].shards, fused.tables[i].shards);
  }
}

TEST(Planner, SaysWhichTableDoesNotFitAndByHowMuch) {
  EmbeddingsConfig config{
      .tables = {table_of(10, 4, TableWise, "small"), table_of(kGib / 64, 64, TableWise, "big")}};
  const std::int64_t needed = estimate_of(config, {2, 2}).tables[1].load.device_bytes;
  config.topology = {.hbm_bytes = 4 * kGib, .reserved_fraction = 0.25};
  const ConfigError error = planning_error(config, {2, 2}).value();
  EXPECT_EQ(error.key(), "topology.hbm_gib");
  EXPECT_THAT(error.cause(), testing::HasSubstr("table \"big\" does not fit in the device memory"));
  EXPECT_THAT(error.cause(), testing::HasSubstr("by " + std::to_string(needed - 3 * kGib)));
  ASSERT_THAT(error.remedy(), testing::StartsWith("Raise topology.hbm_gib to 5.37, or let the "
                                                  "table be row_wise"));
  config.tables[1].sharding_type = RowWise;
  EXPECT_FALSE(planning_error(config, {2, 2}));
  config.tables[1].sharding_type = TableWise;
  config.topology.hbm_bytes = static_cast<std::int64_t>(5.37 * kGib);
  EXPECT_FALSE(planning_error(config, {2, 2}));
}

TEST(Planner, BudgetsUvmTablesInHostMemory) {
  EmbeddingsConfig config{.tables = {table_of(kGib / 64, 64)}, .topology = {.hbm_bytes = 2 * kGib}};
  EXPECT_TRUE(planning_error(config, {}));
  config.tables[0].compute_kernel = ComputeKernel::FusedUvm;
  const Load paged = estimate_of(config, {}).ranks[0];
  EXPECT_EQ(paged.host_bytes, 4 * kGib);
  EXPECT_EQ(paged.device_bytes, paged.input_bytes + paged.output_bytes);
  config.tables[0].compute_kernel = ComputeKernel::FusedUvmCaching;
  const Load cached = estimate_of(config, {}).ranks[0];
  EXPECT_GT(cached.device_bytes, 4 * kGib / 5);
  EXPECT_LT(cached.milliseconds, paged.milliseconds);
  config.topology.ddr_bytes = 3 * kGib;
  EXPECT_EQ(planning_error(config, {}).value().key(), "topology.ddr_gib");
  EXPECT_FALSE(planning_error(config, {2, 2}));
}

TEST(Planner, FillsALargeClusterEvenly) {
  EmbeddingsConfig config = random_model(Random(2), 500);
  config.topology.hbm_bytes =
      fullest_device(estimate_of(uniform(config, RowWise), {128, 8})) / 4 * 5;
  const PlanEstimate estimate = estimate_of(config, {128, 8});
  EXPECT_LE(fullest_device(estimate), config.topology.hbm_bytes);
  Load total;
  for (const Load& rank : estimate.ranks) total += rank;
  EXPECT_LE(estimate.step_milliseconds(), 1.1 * total.milliseconds / 128);
}

TEST(Estimate, CountsBytesOnEveryReplica) {
  EmbeddingsConfig config{.tables = {table_of(1000, 16, TableWise)},
                          .replication = {.sharding_group_size = 2},
                          .topology = {.batch_size = 10}};
  config.tables[0].optimizer.type = OptimizerType::RowwiseAdagrad;
  config.tables[0].data_type = Precision::Fp16;
  config.tables[0].pooling_factor = 3;
  config.tables[0].ranks = {1};
  const PlanEstimate estimate = estimate_of(config, {4, 4});
  EXPECT_EQ(estimate.ranks[1].shard_count, 0);
  for (const Rank rank : {2, 3}) {
    EXPECT_EQ(estimate.ranks[rank].input_bytes, 20 * 4 + 60 * 8);
    EXPECT_EQ(estimate.ranks[rank].output_bytes, 20 * 16 * 4);
    EXPECT_EQ(estimate.ranks[rank].device_bytes, 1000 * (16 * 2 + 4) + 560 + 1280);
  }
  EXPECT_EQ(estimate.tables[0].load.shard_count, 2);
  EXPECT_EQ(estimate.step_milliseconds(), estimate.ranks[2].milliseconds);
}

TEST(Estimate, SaturatesOnAbsurdInputs) {
  EmbeddingsConfig config{.tables = {table_of(std::int64_t{1} << 50, 512)}};
  config.tables[0].pooling_factor = 1e308;
  const PlanEstimate estimate = estimate_of(config, {4, 2});
  EXPECT_EQ(fullest_device(estimate), std::numeric_limits<std::int64_t>::max());
  EXPECT_FALSE(std::isnan(estimate.step_milliseconds()));
}

}  // namespace
}  // namespace shardsim::plan_testing
