// The GPU's routing against the CPU's, which the oracle judges.

#include <gmock/gmock.h>

#include <numeric>

#include "shardsim/core/random.h"
#include "shardsim/plan/planner.h"
#include "tests/gpu/gpu_test.h"

namespace shardsim {
namespace {

using RouteBags = std::vector<std::vector<std::int64_t>>;

struct RouteCase {
  std::vector<TableConfig> tables;
  std::int32_t world_size = 1;
  JaggedBatch batch;
  bool wants_places = true;  ///< Without them, keys that no shard splits take a shorter way.
};

// What a route wrote, less the room that it left unused.
struct RouteOutcome {
  std::string error;
  std::vector<std::int64_t> counts;
  std::vector<std::int32_t> lengths;
  std::vector<std::int64_t> ids;
  std::vector<float> weights;
  std::vector<std::int64_t> vector_offsets;
  std::vector<std::int64_t> filled_bags;
  std::vector<std::int64_t> replaced_ids;
};

// Pieces are numbered by owner, so those of one lookup are not neighbours.
std::shared_ptr<RouteTable> route_table_of(const RouteCase& test) {
  const ShardingPlan plan = make_plan({.tables = test.tables}, {test.world_size, test.world_size});
  auto routes = std::make_shared<RouteTable>();
  for (std::int32_t t = 0; t < count_of(test.tables); ++t) {
    const TableConfig& table = test.tables[t];
    const TablePlan& shards = plan.tables[t];
    routes->lookups.push_back({t, table.name, table, Router(table, shards), shards.row_shard_count,
                               std::vector<std::int32_t>(shards.shards.size()),
                               table.pooling != Pooling::None && shards.row_shard_count > 1});
  }
  for (Rank owner = 0; owner < test.world_size; ++owner) {
    for (LookupRoute& route : routes->lookups) {
      const std::vector<Shard>& shards = plan.tables[route.lookup].shards;
      for (std::size_t i = 0; i < shards.size(); ++i) {
        if (shards[i].rank != owner) continue;
        route.pieces[i] = static_cast<std::int32_t>(routes->piece_widths.size());
        routes->piece_widths.push_back(shards[i].columns.size());
      }
    }
  }
  return routes;
}

RouteOutcome route_on(Device& device, const Parts& parts, const RouteCase& test) {
  const auto stream = device.create_stream("main");
  const auto routes = route_table_of(test);
  const KeyedJaggedTensor batch = KeyedJaggedTensor::on_host(test.batch).to(*stream);
  std::int64_t bag_count = 0;
  std::int64_t room = 0;
  for (const LookupRoute& route : routes->lookups) {
    const KeyedJaggedTensor::Key& key = batch.keys()[route.lookup];
    bag_count += key.bags.size() * count_of(route.pieces);
    room += key.ids.size() * count_of(route.pieces) / route.row_shard_count;
  }
  // Unused room then compares equal.
  const auto filled = [&](std::int64_t size) {
    return upload(*stream, std::vector<std::int64_t>(size, -7), "routed");
  };
  const bool pooled = test.tables[0].pooling != Pooling::None;
  const std::int64_t by_id = test.wants_places ? room : 0;
  const RoutedIds routed{
      .counts = filled(PieceCounts::kSize * count_of(routes->piece_widths)),
      .lengths = upload(*stream, std::vector<std::int32_t>(bag_count, -7), "lengths"),
      .ids = filled(room),
      .weights = upload(*stream, std::vector<float>(pooled ? room : 0, -7), "weights"),
      .vector_offsets = filled(pooled ? 0 : by_id),
      .filled_bags = filled(pooled ? by_id : 0),
      .replaced_ids = filled(count_of(routes->lookups))};
  try {
    parts.route_kernel->route(*stream, routes, batch, batch.keys(), {.step = 3}, routed);
    stream->synchronize();
  } catch (const InputError& error) {
    return {.error = error.what()};
  }
  return {"",
          download(*stream, routed.counts),
          download(*stream, routed.lengths),
          download(*stream, routed.ids),
          download(*stream, routed.weights),
          download(*stream, routed.vector_offsets),
          download(*stream, routed.filled_bags),
          download(*stream, routed.replaced_ids)};
}

TableConfig random_routed_table(Random random, std::int32_t world_size, bool pooled, bool by_rows) {
  TableConfig table{
      .num_embeddings =
          random.at(0).below(4) == 0 ? std::int64_t{5} << 32 : 8 + random.at(1).below(90),
      .embedding_dim = 12,
      .pooling = pooled ? Pooling::Sum : Pooling::None,
      .bounds_check = random.at(2).below(2) == 0 ? BoundsCheck::Replace : BoundsCheck::Modulo,
      .sharding_type = by_rows ? ShardingType::RowWise : ShardingType::TableWise};
  const std::int64_t shape = random.at(3).below(8);
  if (shape == 0) {
    table.sharding_type = ShardingType::ColumnWise;
    table.column_sizes = {4, 8};
  } else if (by_rows && shape == 1) {
    table.row_capacities.resize(world_size);
    std::iota(table.row_capacities.begin(), table.row_capacities.end(), 1);
  } else if (by_rows && shape == 2 && pooled) {
    table.sharding_type = ShardingType::GridShard;
    table.column_sizes = {8, 4};
  } else if (by_rows && shape >= 5) {
    const std::int64_t kind = random.at(4).below(3);
    table.bounds_check = BoundsCheck::Error;
    table.managed_collision = {
        .kind = static_cast<CollisionKind>(kind),
        .eviction_policy = kind == 0 ? EvictionPolicy::Lfu : EvictionPolicy::None,
        .input_hash_size = kind < 2 ? 50 * random.at(5).below(2) : 0};
  }
  const std::int64_t extra = random.at(6).below(3);
  table.use_index_dedup = !pooled && by_rows && extra > 0;
  table.weighted = pooled && extra == 1;
  if (pooled && extra == 2) table.feature_processor = {.max_length = 3, .truncate = true};
  return table;
}

RouteCase random_route_case(std::uint64_t seed) {
  const Random random(seed);
  RouteCase test{.world_size = 1 + static_cast<std::int32_t>(random.at(0).below(5))};
  const std::int64_t samples = random.at(1).below(24);
  for (std::int64_t t = 0; t <= random.at(2).below(4); ++t) {
    const Random own = random.at(3).at(t);
    TableConfig table = random_routed_table(own, test.world_size, seed % 2 == 0, seed % 3 != 0);
    table.name = "t" + std::to_string(t);
    RouteBags bags(samples);
    std::vector<std::vector<float>> weights(samples);
    for (std::int64_t sample = 0; sample < samples; ++sample) {
      const Random bag = own.at(10).at(sample);
      for (std::int64_t i = 0; i < bag.below(bag.at(-1).below(12) == 0 ? 80 : 5); ++i) {
        // Few enough to repeat, and some beyond each end of the table.
        bags[sample].push_back((bag.at(i).below(24) - 2) * (table.num_embeddings / 20 + 1));
        weights[sample].push_back(static_cast<float>(bag.at(i).at(0).unit()));
      }
    }
    test.batch.add(table.name, bags, weights);
    test.tables.push_back(std::move(table));
  }
  return test;
}

class GpuRouting : public GpuTest {
 protected:
  RouteOutcome expect_as_on_cpu(const RouteCase& test) {
    const RouteOutcome expected = route_on(*make_cpu_device(), {}, test);
    RouteOutcome actual = route_on(device(), parts(), test);
    EXPECT_EQ(actual.error, expected.error);
    EXPECT_EQ(actual.counts, expected.counts);
    EXPECT_EQ(actual.lengths, expected.lengths);
    EXPECT_EQ(actual.ids, expected.ids);
    EXPECT_EQ(actual.weights, expected.weights);
    EXPECT_EQ(actual.vector_offsets, expected.vector_offsets);
    EXPECT_EQ(actual.filled_bags, expected.filled_bags);
    EXPECT_EQ(actual.replaced_ids, expected.replaced_ids);
    return actual;
  }

  std::string error_of(const RouteBags& first, const RouteBags& second) {
    RouteCase test{.world_size = 2};
    for (const char* name : {"a", "b"}) {
      test.tables.push_back({.name = name,
                             .num_embeddings = 10,
                             .embedding_dim = 4,
                             .feature_processor = {{.max_length = 2}},
                             .sharding_type = ShardingType::RowWise});
    }
    test.batch.add("a", first);
    test.batch.add("b", second);
    return expect_as_on_cpu(test).error;
  }
};

TEST_P(GpuRouting, sorts_random_batches_as_the_cpu_does) {
  std::int64_t sent_count = 0;
  std::int64_t replaced_count = 0;
  for (std::uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const RouteOutcome outcome = expect_as_on_cpu(random_route_case(seed));
    sent_count += std::reduce(outcome.lengths.begin(), outcome.lengths.end());
    replaced_count += std::reduce(outcome.replaced_ids.begin(), outcome.replaced_ids.end());
  }
  EXPECT_GT(sent_count, 5000);
  EXPECT_GT(replaced_count, 100);
}

TEST_P(GpuRouting, sends_whole_keys_as_the_cpu_does) {
  for (std::uint64_t seed = 0; seed < 180 && !HasFailure(); seed += 3) {
    SCOPED_TRACE(seed);
    RouteCase test = random_route_case(seed);
    test.wants_places = false;
    for (TableConfig& table : test.tables) {
      if (table.feature_processor) table.feature_processor->max_length = 80;
    }
    expect_as_on_cpu(test);
  }
}

TEST_P(GpuRouting, names_the_first_bad_id_or_long_bag_of_the_batch) {
  using testing::StartsWith;
  EXPECT_THAT(error_of({{1}, {}, {2, 10}}, {{-1}, {}, {}}),
              StartsWith(R"(step 3, feature "a", sample 2: id 10 is outside table "a")"));
  EXPECT_THAT(error_of({{1}, {}, {2}}, {{}, {-1, 11}, {1, 2, 3}}),
              StartsWith(R"(step 3, feature "b", sample 1: id -1 is outside)"));
  EXPECT_THAT(error_of({{1}, {}, {2}}, {{}, {99, 1, 2, 3}, {12}}),
              StartsWith(R"(step 3, feature "b", sample 1: a bag of 4 ids is longer)"));
  EXPECT_EQ(error_of({{1}, {}, {2}}, {{}, {9, 0}, {}}), "");
}

TEST_P(GpuRouting, offsets_pass_32_bits_and_leave_out_only_the_listed_empty_bags) {
  const auto stream = device().create_stream("main");
  const auto kernel = parts().route_kernel;
  constexpr std::int32_t kLong = 2'000'000'000;
  const auto offsets = kernel->offsets_of(
      *stream, upload(*stream, std::vector{0, kLong, 0, 0, kLong, 0, kLong, 0}, "lengths"));
  constexpr std::int64_t kWide = kLong;
  EXPECT_THAT(download(*stream, offsets), testing::ElementsAre(0, 0, kWide, kWide, kWide, 2 * kWide,
                                                               2 * kWide, 3 * kWide, 3 * kWide));
  const std::vector<Range> skipping{{1, 3}, {3, 3}, {5, 8}};
  EXPECT_THAT(download(*stream, kernel->without_empty_bags(*stream, offsets, skipping, 5)),
              testing::ElementsAre(0, 0, kWide, kWide, 2 * kWide, 3 * kWide));
  EXPECT_THAT(download(*stream, kernel->offsets_of(*stream, {})), testing::ElementsAre(0));
  EXPECT_THROW(static_cast<void>(
                   download(*stream, kernel->without_empty_bags(*stream, offsets, skipping, 2))),
               ShapeError);
}

SHARDSIM_ON_GPUS(GpuRouting);

}  // namespace
}  // namespace shardsim
