#include <gmock/gmock.h>

#include "shardsim/device/cpu_device.h"
#include "shardsim/kernels/route_kernel.h"
#include "shardsim/plan/planner.h"

namespace shardsim {
namespace {

using testing::ElementsAre;

// Up to 2^32 rows the division is a multiplication, which would go wrong at the boundaries first.
TEST(PlainRoute, ids_beside_a_boundary_reach_their_own_shards_in_a_table_of_any_height) {
  for (const std::int64_t block : {2LL, 1'000'003LL, 1LL << 30U, 1'431'655'765LL, 1LL << 40U}) {
    const TableConfig table{.name = "t",
                            .num_embeddings = 3 * block,
                            .embedding_dim = 4,
                            .sharding_type = ShardingType::RowWise};
    const Router router(table, make_plan({.tables = {table}}, {3, 3}).tables[0]);
    const auto routes = std::make_shared<RouteTable>(
        RouteTable{{{0, "t", table, router, 3, {0, 1, 2}, true}}, {4, 4, 4}});
    JaggedBatch features;
    features.add("t", {{3 * block - 1, block, block - 1}, {}, {2 * block, 2 * block - 1}, {0}});

    const auto stream = make_cpu_device()->create_stream("main");
    const KeyedJaggedTensor batch = KeyedJaggedTensor::on_host(features).to(*stream);
    const RoutedIds routed{.counts = {*stream, 9, "counts"},
                           .lengths = {*stream, 12, "lengths"},
                           .ids = {*stream, 6, "ids"},
                           .filled_bags = {*stream, 6, "filled bags"},
                           .replaced_ids = {*stream, 1, "replaced"}};
    make_cpu_route_kernel()->route(*stream, routes, batch, batch.keys(), {}, routed);
    EXPECT_THAT(download(*stream, routed.counts), ElementsAre(4, 2, 2, 4, 2, 2, 4, 2, 2));
    EXPECT_THAT(download(*stream, routed.lengths), ElementsAre(1, 0, 0, 1, 1, 0, 1, 0, 1, 0, 1, 0));
    EXPECT_THAT(download(*stream, routed.ids),
                ElementsAre(block - 1, 0, 0, block - 1, block - 1, 0));
    EXPECT_THAT(download(*stream, routed.filled_bags), ElementsAre(0, 3, 0, 2, 0, 2));
  }
}

}  // namespace
}  // namespace shardsim
