// A real run's plan is held against a config that asks for another one.
#include <gmock/gmock.h>

#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

std::string four_ranks_with(const std::string& table_keys, int host_size) {
  return "world_size = 4\nsteps = 1\nbatch_size = 1\nlocal_world_size = " +
         std::to_string(host_size) +
         "\ntables = [{ name = 't', num_embeddings = 10, embedding_dim = 16, " + table_keys + " }]";
}

/// The findings when the ranks plan by `ran` on one host, and the judge is told `asked`.
std::string findings_when_asked(const std::string& ran, const std::string& asked,
                                int asked_host_size = 4) {
  Tape tape(four_ranks_with(ran, 4));
  EXPECT_EQ(findings_of(tape.judge()), "");
  tape.scenario = parse_scenario(four_ranks_with(asked, asked_host_size));
  return findings_of(tape.judge());
}

auto breaks_cover(const std::string& pattern) {
  return testing::ContainsRegex("exact-cover: .*" + pattern);
}

TEST(PlanRules, the_type_must_be_one_that_the_table_allows) {
  const std::string ran = "sharding_type = 'data_parallel'";
  EXPECT_THAT(findings_when_asked(ran, "sharding_type = 'row_wise'"), breaks_cover("rules out"));
  EXPECT_THAT(findings_when_asked(ran, "sharding_types = ['row_wise']"), breaks_cover("rules out"));
}

TEST(PlanRules, rows_must_be_cut_as_asked) {
  const std::string even = "sharding_type = 'row_wise'";
  const std::string sized = even + ", row_sizes = [3, 3, 2, 2]";
  EXPECT_THAT(findings_when_asked(even, sized), breaks_cover("3 rows in part 2 instead of 2"));
  EXPECT_THAT(findings_when_asked(sized, even), breaks_cover("2 rows in part 2 instead of 3"));
  EXPECT_THAT(findings_when_asked(even, even + ", row_capacities = [1, 1]"),
              breaks_cover("rows in 4 parts instead of 2"));
}

TEST(PlanRules, columns_must_be_cut_as_asked) {
  const std::string type = "sharding_type = 'column_wise', ";
  for (const char* asked : {"min_partition = 4", "column_sizes = [6, 10]", "ranks = [0]"}) {
    EXPECT_THAT(findings_when_asked(type + "min_partition = 8", type + asked),
                breaks_cover("columns in"));
  }
}

TEST(PlanRules, shards_must_be_on_the_ranks_that_were_asked_for) {
  const std::string type = "sharding_type = 'row_wise'";
  const std::string reversed = type + ", ranks = [3, 2, 1, 0]";
  EXPECT_THAT(findings_when_asked(type, reversed), breaks_cover("shard 0 on rank 0, where"));
  EXPECT_THAT(findings_when_asked(reversed, type), breaks_cover("shard 0 on rank 3, where"));
}

TEST(PlanRules, blocks_must_not_share_a_rank_while_another_has_none) {
  const std::string columns = "sharding_type = 'column_wise', min_partition = 4";
  EXPECT_THAT(findings_when_asked(columns + ", ranks = [0, 1]", columns),
              breaks_cover("crowds 4 column blocks into 2 of 4 places"));
}

TEST(PlanRules, a_table_of_one_host_must_not_spread_over_two) {
  const std::string columns = "sharding_type = 'table_column_wise', min_partition = 4";
  EXPECT_THAT(findings_when_asked(columns, columns, 2), breaks_cover("off the host"));
  const std::string rows = "sharding_type = 'table_row_wise', row_sizes = [5, 5]";
  EXPECT_THAT(findings_when_asked(rows + ", ranks = [1, 2]", rows, 2),
              breaks_cover("off the host"));
}

}  // namespace
}  // namespace shardsim::sim
