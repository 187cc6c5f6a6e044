#include "shardsim/oracle/collision.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "shardsim/core/names.h"
#include "shardsim/oracle/geometry.h"

namespace shardsim::sim::oracle {
namespace {

using Numbers = std::vector<std::int64_t>;

Admissions train_on(CollisionModel& model, const Numbers& ids, std::int64_t clock = 0) {
  std::vector<WrittenId> written;
  for (const std::int64_t id : ids) written.push_back({.id = id});
  return model.train(written, clock);
}

Numbers rows_read_by(const CollisionModel& model, const Numbers& ids) {
  Numbers rows;
  for (const std::int64_t id : ids) {
    rows.push_back(model.own_row(id) == kNoRow ? model.fallback_row(id) : model.own_row(id));
  }
  return rows;
}

TEST(OracleMch, replays_the_golden_traces) {
  const auto golden = nlohmann::json::parse(std::ifstream("fixtures/golden/mch-traces.json"));
  ASSERT_EQ(golden["cases"].size(), 18U);
  for (const auto& trace : golden["cases"]) {
    const ManagedCollisionConfig config{
        .eviction_policy = *parse_name<EvictionPolicy>(trace["policy"].get<std::string>()),
        .eviction_interval = trace["eviction_interval"],
        .decay_exponent = trace["decay_exponent"],
        .history = CollisionHistory::FirstBatch};
    const auto model = make_mch_model(config, 1, trace["zch_size"], trace["zch_size"]);
    for (const auto& step : trace["steps"]) {
      const auto ids = step["ids"].get<Numbers>();
      const Numbers reset = step["training"] ? train_on(*model, ids).reset_rows : Numbers();
      ASSERT_EQ(rows_read_by(*model, ids), step["remapped"].get<Numbers>()) << step;
      EXPECT_TRUE(std::ranges::is_permutation(reset, step["evicted"].get<Numbers>())) << step;
    }
  }
}

TEST(OracleMch, ties_go_to_the_smaller_id_and_then_to_the_resident) {
  const auto model = make_mch_model({.eviction_interval = 1}, 1, 4, 4);
  EXPECT_EQ(train_on(*model, {7, 7, 5}).reset_rows, (Numbers{1, 2}));
  EXPECT_EQ(train_on(*model, {9, 3, 5}).reset_rows, Numbers{0});
  EXPECT_EQ(train_on(*model, {9, 9, 3, 8}).reset_rows, Numbers{});
  EXPECT_EQ(rows_read_by(*model, {3, 5, 7, 9}), (Numbers{0, 2, 1, 3}));
  EXPECT_EQ(train_on(*model, {9, 9, 9}).evicted_rows, Numbers{1});
}

TEST(OracleMch, forty_million_slots_cost_only_their_residents) {
  const auto model = make_mch_model({.eviction_interval = 1}, 1, 40'000'000, 40'000'010);
  train_on(*model, {INT64_MAX, -1});
  EXPECT_EQ(rows_read_by(*model, {-1, INT64_MAX}), (Numbers{39'999'997, 39'999'998}));
  EXPECT_TRUE((Range{40'000'000, 40'000'010}.contains(model->fallback_row(5))));
}

TEST(OracleMch, the_average_filter_admits_ids_above_the_mean_count) {
  const auto model =
      make_mch_model({.eviction_interval = 1, .filter = AdmissionFilter::Average}, 1, 8, 8);
  train_on(*model, {1, 2, 2, 3, 3, 3});
  EXPECT_EQ(rows_read_by(*model, {1, 2, 3}), (Numbers{7, 7, 6}));
}

TEST(OracleMpzch, hashes_as_fbgemm_does) {
  EXPECT_EQ(probe_hash(0), 0xffd8b21eb0d00460);
  EXPECT_EQ(probe_hash(1), 0xd6290c3e64a73f15);
  EXPECT_EQ(probe_hash(4091), 0x5df8e7fba3edaa9c);
  EXPECT_EQ(probe_hash(-2), 0xa4d9bca1e5e72607);
}

// In a bucket of two rows, ids 0 and 4091 start at row 0, and ids 1 and -2 at row 1.
std::unique_ptr<CollisionModel> two_rows(const ManagedCollisionConfig& config) {
  return make_mpzch_model(config, 1, 0, 2, 1);
}

TEST(OracleMpzch, probes_and_then_falls_back_or_drops) {
  for (const bool drops : {false, true}) {
    const auto model =
        two_rows({.eviction_policy = EvictionPolicy::None, .disable_fallback = drops});
    EXPECT_EQ(train_on(*model, {1, -2, 0}).reset_rows, Numbers{});
    EXPECT_EQ(rows_read_by(*model, {1, -2, 0}), (Numbers{1, 0, drops ? kNoRow : 0}));
  }
}

TEST(OracleMpzch, ttl_takes_the_first_expired_row_and_lru_the_stalest) {
  for (const EvictionPolicy policy : {EvictionPolicy::SingleTtl, EvictionPolicy::Lru}) {
    const auto model = two_rows({.eviction_policy = policy});
    train_on(*model, {1}, 0);
    train_on(*model, {0}, 1);
    EXPECT_EQ(train_on(*model, {4091}, 1).evicted_rows, Numbers{});
    EXPECT_EQ(train_on(*model, {4091}, 3).evicted_rows,
              Numbers{policy == EvictionPolicy::Lru ? 1 : 0});
  }
}

TEST(OracleMpzch, refused_ids_read_the_reserved_rows) {
  const auto model = two_rows({.opt_in_prob = 0, .percent_reserved_slots = 100});
  train_on(*model, {0, 1});
  EXPECT_TRUE(model->residents().empty());
  EXPECT_EQ(rows_read_by(*model, {0, 1}), (Numbers{1, 1}));
}

TEST(OracleRouting, skips_empty_shards) {
  const TableGeometry geometry{.row_shards = {{0, 0}, {0, 3}, {3, 3}, {3, 5}, {5, 5}}};
  TableConfig table{.num_embeddings = 5};
  EXPECT_EQ(Owners(table, geometry).row_shard_of(2), 1);
  EXPECT_EQ(Owners(table, geometry).row_shard_of(3), 3);
  table.managed_collision = {.input_hash_size = 100};
  EXPECT_EQ(Owners(table, geometry).row_shard_of(49), 1);
  EXPECT_EQ(Owners(table, geometry).row_shard_of(50), 3);
  EXPECT_EQ(Owners(table, geometry).row_shard_of(-2), 1);
}

TEST(OracleRouting, lays_replicas_out_both_ways) {
  EXPECT_EQ(Replication({.sharding_group_size = 4}, 8).group_of(1), (std::vector{1, 3, 5, 7}));
  EXPECT_EQ(
      Replication({.sharding_group_size = 4, .use_inter_host_allreduce = true}, 8).group_of(1),
      (std::vector{4, 5, 6, 7}));
}

}  // namespace
}  // namespace shardsim::sim::oracle
