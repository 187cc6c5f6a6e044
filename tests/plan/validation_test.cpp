#include "shardsim/plan/validation.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "shardsim/core/error.h"
#include "shardsim/core/names.h"
#include "tests/plan/plan_harness.h"

namespace shardsim::plan_testing {
namespace {

constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

void expect_refused(const EmbeddingsConfig& config, World world, const std::string& key,
                    const std::string& quoted) {
  try {
    validate(config, world);
    ADD_FAILURE() << "accepted a bad " << key << ": " << quoted;
  } catch (const ConfigError& error) {
    EXPECT_EQ(error.key(), key);
    EXPECT_THAT(error.cause(), testing::HasSubstr(quoted));
    EXPECT_FALSE(error.remedy().empty()) << key;
  }
}

/// Checks the second table of a model on 2 hosts of 2. Left unset, it is "t" of 10 × 8.
void expect_refused(TableConfig table, const std::string& key, const std::string& quoted) {
  if (table.name.empty()) table.name = "t";
  if (table.num_embeddings == 0) table.num_embeddings = 10;
  if (table.embedding_dim == 0) table.embedding_dim = 8;
  const EmbeddingsConfig config{.tables = {table_of(1, 1, {}, "first"), table}};
  expect_refused(config, {4, 2}, "tables[1]." + key, quoted);
  expect_refused(config, {4, 2}, "tables[1]." + key, "table \"");
}

void expect_refused(const ManagedCollisionConfig& collision, const std::string& key,
                    const std::string& quoted) {
  expect_refused(TableConfig{.managed_collision = collision}, "managed_collision." + key, quoted);
}

TEST(Validation, RefusesBadWorldsAndGlobalSettings) {
  expect_refused({}, {0, 1}, "world_size", "is 0");
  expect_refused({}, {4, 3}, "local_world_size", "is 3");
  expect_refused({}, {4, 0}, "local_world_size", "is 0");
  const auto refuse = [](const EmbeddingsConfig& config, const char* key, const char* quoted) {
    expect_refused(config, {4, 2}, key, quoted);
  };
  refuse({.replication = {.sharding_group_size = 3}}, "replication.sharding_group_size", "3");
  refuse({.replication = {.sharding_group_size = -2}}, "replication.sharding_group_size", "-2");
  refuse({.replication = {.sync_interval = -1}}, "replication.sync_interval", "-1");
  refuse({.flat_shard_limit_bytes = -1}, "flat_shard_limit_bytes", "-1");
  refuse({.qcomms = {.forward_loss_scale = 0}}, "qcomms.forward_loss_scale", "0");
  refuse({.qcomms = {.backward_loss_scale = INFINITY}}, "qcomms.backward_loss_scale", "inf");
  refuse({.topology = {.hbm_bytes = 0}}, "topology.hbm_gib", "0");
  refuse({.topology = {.ddr_bytes = -(1 << 30)}}, "topology.ddr_gib", "-1");
  refuse({.topology = {.reserved_fraction = 1}}, "topology.reserved_fraction", "1");
  refuse({.topology = {.hbm_bandwidth = NAN}}, "topology.hbm_bandwidth", "nan");
  refuse({.topology = {.ddr_bandwidth = 0}}, "topology.ddr_bandwidth", "0");
  refuse({.topology = {.hbm_to_ddr_bandwidth = 0}}, "topology.hbm_to_ddr_bandwidth", "0");
  refuse({.topology = {.intra_host_bandwidth = 0}}, "topology.intra_host_bandwidth", "0");
  refuse({.topology = {.inter_host_bandwidth = 0}}, "topology.inter_host_bandwidth", "0");
  refuse({.topology = {.batch_size = 0}}, "topology.batch_size", "0");
}

TEST(Validation, RefusesBadNames) {
  expect_refused({.tables = {table_of(1, 1, {}, "")}}, {}, "tables[0].name", "empty");
  expect_refused({.name = "first"}, "name", "same name");
  expect_refused({.feature_names = {"a", "b", "a"}}, "feature_names", "\"a\" twice");
  expect_refused({.feature_names = {""}}, "feature_names", "empty");
  expect_refused({.feature_names = {"first", "first@t"}}, "feature_names", "\"first@t\"");
  expect_refused({.name = "a\x1b[2J", .num_embeddings = -1}, "num_embeddings", "a\\x1b[2J");
}

TEST(Validation, RefusesBadNumbers) {
  expect_refused({.tables = {table_of(0, 1)}}, {}, "tables[0].num_embeddings", "is 0");
  expect_refused({.num_embeddings = kHuge}, "num_embeddings", std::to_string(kHuge));
  expect_refused({.embedding_dim = -4}, "embedding_dim", "-4");
  expect_refused({.embedding_dim = kHuge}, "embedding_dim", std::to_string(kHuge));
  expect_refused({.data_type = Precision::Bf16}, "data_type", "bf16");
  expect_refused({.weight_init_min = 2}, "weight_init_min", "2 is above");
  expect_refused({.weight_init_max = NAN}, "weight_init_max", "nan");
  expect_refused({.data_type = Precision::Fp16, .weight_init_max = 7e4F}, "weight_init_max",
                 "7000");
  expect_refused({.pooling_factor = -1}, "pooling_factor", "-1");
  expect_refused({.cache_load_factor = 1.5}, "cache_load_factor", "1.5");
  expect_refused({.feature_processor = {{.max_length = 0}}}, "feature_processor.max_length", "0");
  expect_refused({.feature_processor = {{.max_length = 1, .learning_rate = -1}}},
                 "feature_processor.learning_rate", "-1");
  using Optimizer = OptimizerConfig;
  const std::pair<std::string, float Optimizer::*> fields[] = {
      {"learning_rate", &Optimizer::learning_rate},
      {"eps", &Optimizer::eps},
      {"beta1", &Optimizer::beta1},
      {"beta2", &Optimizer::beta2},
      {"weight_decay", &Optimizer::weight_decay},
      {"momentum", &Optimizer::momentum},
      {"eta", &Optimizer::eta},
      {"max_gradient", &Optimizer::max_gradient},
      {"max_norm", &Optimizer::max_norm}};
  for (const auto& [key, field] : fields) {
    for (const float value : {-0.5F, NAN, INFINITY}) {
      TableConfig table;
      table.optimizer.*field = value;
      expect_refused(table, "optimizer." + key, key);
    }
  }
  expect_refused({.optimizer = {.beta1 = 1}}, "optimizer.beta1", "is 1");
}

TEST(Validation, RefusesBadCollisionSettings) {
  using Collision = ManagedCollisionConfig;
  expect_refused(Collision{.mch_size = 10}, "mch_size", "is 10");
  expect_refused(Collision{.mch_size = -1}, "mch_size", "is -1");
  expect_refused(Collision{.input_hash_size = -1}, "input_hash_size", "-1");
  expect_refused(Collision{.eviction_interval = 0}, "eviction_interval", "0");
  expect_refused(Collision{.decay_exponent = -1}, "decay_exponent", "-1");
  expect_refused(Collision{.filter_threshold = NAN}, "filter_threshold", "nan");
  expect_refused(Collision{.filter_probability = 2}, "filter_probability", "2");
  expect_refused(Collision{.read_only_features = {"x"}}, "read_only_features", "\"x\"");
  expect_refused(Collision{.read_only_features = {"t", "t"}}, "read_only_features", "twice");
  expect_refused(Collision{.max_probe = 4}, "max_probe", "nothing under mch");
  expect_refused(Collision{.eviction_policy = EvictionPolicy::None}, "eviction_policy", "none");
  expect_refused(Collision{.kind = CollisionKind::Mpzch}, "eviction_policy", "lfu");

  const auto refuse_mpzch = [](Collision collision, const char* key, const char* quoted) {
    collision.kind = CollisionKind::Mpzch;
    if (collision.eviction_policy == EvictionPolicy::Lfu) {
      collision.eviction_policy = EvictionPolicy::Lru;
    }
    expect_refused(collision, key, quoted);
  };
  constexpr EvictionPolicy kPerFeature = EvictionPolicy::PerFeatureTtl;
  refuse_mpzch({.mch_size = 1}, "mch_size", "nothing under mpzch");
  refuse_mpzch({.total_num_buckets = 11}, "total_num_buckets", "11");
  refuse_mpzch({.max_probe = 0}, "max_probe", "0");
  refuse_mpzch({.single_ttl = -1}, "single_ttl", "-1");
  refuse_mpzch({.opt_in_prob = 101}, "opt_in_prob", "101");
  refuse_mpzch({.percent_reserved_slots = -1}, "percent_reserved_slots", "-1");
  refuse_mpzch({.per_feature_ttl = {1}}, "per_feature_ttl", "nothing under");
  refuse_mpzch({.eviction_policy = kPerFeature}, "per_feature_ttl", "0 entries");
  refuse_mpzch({.eviction_policy = kPerFeature, .per_feature_ttl = {-3}}, "per_feature_ttl", "-3");
}

TEST(Validation, RefusesBadRanks) {
  expect_refused({.ranks = {4}}, "ranks", "rank 4");
  expect_refused({.ranks = {-1}}, "ranks", "rank -1");
  expect_refused({.sharding_type = DataParallel, .ranks = {0}}, "ranks", "only some");
  expect_refused({.sharding_types = {DataParallel}, .ranks = {0}}, "ranks", "nothing");
  expect_refused({.sharding_type = TableWise, .ranks = {0, 1}}, "ranks", "2 ranks");
  expect_refused({.sharding_type = RowWise, .ranks = {1, 0, 1}}, "ranks", "rank 1 two");
  expect_refused({.sharding_type = RowWise, .ranks = {0}, .row_sizes = {5, 5}}, "ranks", "2 row");
  expect_refused({.sharding_type = TableRowWise, .ranks = {1, 2}}, "ranks", "1 and 2");
  expect_refused({.sharding_type = TableColumnWise, .ranks = {0, 3}}, "ranks", "0 and 3");
  expect_refused({.sharding_type = GridShard, .ranks = {0, 1, 2}}, "ranks", "3 entries");
  expect_refused({.sharding_type = GridShard, .ranks = {0, 1, 1, 2}}, "ranks", "1 and 2");
  expect_refused({.sharding_type = ColumnWise, .ranks = {0, 1, 2}}, "ranks", "8 does not divide");
  expect_refused({.sharding_type = ColumnWise, .ranks = {0, 1}, .column_sizes = {8}}, "ranks",
                 "2 ranks");
  TableConfig table = table_of(4, 4);
  table.ranks = {2};
  expect_refused({.tables = {table}, .replication = {.sharding_group_size = 2}}, {4, 2},
                 "tables[0].ranks", "sharding group has 2");
}

TEST(Validation, RefusesBadOrIdleShardSizes) {
  expect_refused({.row_sizes = {5, 4}}, "row_sizes", "adds up to 9");
  expect_refused({.row_sizes = {11, -1}}, "row_sizes", "-1");
  expect_refused({.row_sizes = {kHuge, kHuge, 12}}, "row_sizes", "2^63");
  expect_refused({.row_sizes = {2, 2, 2, 2, 2}}, "row_sizes", "5 entries");
  expect_refused({.sharding_type = TableRowWise, .row_sizes = {2, 4, 4}}, "row_sizes", "one host");
  expect_refused({.managed_collision = mpzch_of(2), .row_sizes = {4, 6}}, "row_sizes", "row 4");
  expect_refused({.row_capacities = {0, 0}}, "row_capacities", "is 0");
  expect_refused({.row_sizes = {10}, .row_capacities = {1}}, "row_capacities", "both");
  expect_refused({.column_sizes = {8, 0}}, "column_sizes", "entry 0");
  expect_refused({.column_sizes = {4}}, "column_sizes", "adds up to 4");
  expect_refused({.min_partition = 4, .column_sizes = {8}}, "min_partition", "both");
  expect_refused({.min_partition = -4}, "min_partition", "-4");
  expect_refused({.sharding_type = RowWise, .column_sizes = {8}}, "column_sizes", "row_wise");
  expect_refused({.sharding_type = TableWise, .row_sizes = {10}}, "row_sizes", "table_wise");
  expect_refused({.sharding_types = {RowWise, RowWise}}, "sharding_types", "twice");
  expect_refused({.sharding_type = TableWise, .sharding_types = {RowWise}}, "sharding_type",
                 "among");
  TableConfig wide = table_of(1, 1 << 20, GridShard);
  wide.min_partition = 4;
  expect_refused({.tables = {wide}}, {1024, 1024}, "tables[0].min_partition", "shards");
}

TEST(Validation, RefusesTheFiveCombinations) {
  const ManagedCollisionConfig mch;
  expect_refused({.managed_collision = mch, .sharding_type = DataParallel}, "sharding_type",
                 "each copy");
  TableConfig table = table_of(4, 4);
  table.managed_collision = mch;
  expect_refused({.tables = {table}, .replication = {.sharding_group_size = 2}}, {4, 2},
                 "tables[0].managed_collision", "2 replicas");
  expect_refused({.pooling = Pooling::None, .weighted = true}, "weighted", "sequence");
  expect_refused({.pooling = Pooling::None, .feature_processor = {{1}}}, "feature_processor",
                 "sequence");
  expect_refused({.use_index_dedup = true}, "use_index_dedup", "sum");
}

TEST(Validation, AcceptsEveryOtherCombinationAtTheSmallestSize) {
  const std::optional<ManagedCollisionConfig> collisions[] = {
      std::nullopt, ManagedCollisionConfig{}, mpzch_of(0)};
  for (const std::string_view name : names_of<ShardingType>()) {
    for (const Pooling pooling : {Pooling::Sum, Pooling::Mean, Pooling::None}) {
      for (const auto& collision : collisions) {
        TableConfig table = table_of(1, 1, parse_name<ShardingType>(name));
        if (collision && table.sharding_type == DataParallel) continue;
        table.pooling = pooling;
        table.managed_collision = collision;
        EXPECT_EQ(plan_of(table, {6, 3}).sharding_type, table.sharding_type);
      }
    }
  }
}

}  // namespace
}  // namespace shardsim::plan_testing
