#include <gmock/gmock.h>

#include "shardsim/fuzz/generate/generator.h"

namespace shardsim::sim {
namespace {

std::string form_of_ranks(const TableConfig& table) {
  const std::size_t sized = std::max(table.row_sizes.size(), table.row_capacities.size());
  if (table.sharding_type == ShardingType::GridShard && sized > 1 && !table.ranks.empty()) {
    return table.ranks.size() < sized ? "a grid's hosts" : "a grid's shards";
  }
  if (table.sharding_type == ShardingType::TableRowWise && sized > 1 && table.ranks.size() == 1) {
    return "a host";
  }
  if (table.sharding_type == ShardingType::RowWise && sized > 0 && table.ranks.empty()) {
    return "sizes alone";
  }
  const bool lists_blocks = table.sharding_type == ShardingType::ColumnWise && !table.ranks.empty();
  return lists_blocks && table.column_sizes.empty() ? "ranks alone" : "";
}

TEST(RankLists, every_form_is_generated_and_is_legal) {
  std::set<std::string> forms;
  for (int seed = 0; seed < 500; ++seed) {
    SeededChoices choices{Random(seed)};
    const Scenario scenario =
        generate_scenario(choices, 6, {Feature::Hosts, Feature::ExplicitShards});
    ASSERT_NO_THROW(preflight(scenario)) << seed;
    for (const TableConfig& table : scenario.embeddings.tables) forms.insert(form_of_ranks(table));
  }
  EXPECT_THAT(forms, testing::IsSupersetOf({"a grid's hosts", "a grid's shards", "a host",
                                            "sizes alone", "ranks alone"}));
}

}  // namespace
}  // namespace shardsim::sim
