#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "shardsim/core/names.h"
#include "shardsim/plan/planner.h"

namespace shardsim {
namespace {

TEST(GoldenShardSizes, EveryCaseMatchesTorchRec) {
  const auto cases =
      nlohmann::json::parse(std::ifstream("fixtures/golden/shard-sizes.json"))["cases"];
  ASSERT_EQ(cases.size(), 250);
  for (const auto& golden : cases) {
    TableConfig table{.name = "t",
                      .num_embeddings = golden["num_embeddings"],
                      .embedding_dim = golden["embedding_dim"]};
    table.sharding_type = parse_name<ShardingType>(golden["sharding_type"].get<std::string>());
    ASSERT_TRUE(table.sharding_type);
    if (!golden["col_wise_shard_dim"].is_null()) table.min_partition = golden["col_wise_shard_dim"];
    const ShardingPlan plan =
        make_plan({.tables = {table}}, {golden["world_size"], golden["local_world_size"]});

    using Pairs = std::vector<std::array<std::int64_t, 2>>;
    Pairs sizes;
    Pairs offsets;
    for (const Shard& shard : plan.tables[0].shards) {
      sizes.push_back({shard.rows.size(), shard.columns.size()});
      offsets.push_back({shard.rows.begin, shard.columns.begin});
    }
    EXPECT_EQ(sizes, golden["sizes"].get<Pairs>()) << golden;
    EXPECT_EQ(offsets, golden["offsets"].get<Pairs>()) << golden;
  }
}

}  // namespace
}  // namespace shardsim
