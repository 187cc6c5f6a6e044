#include <gmock/gmock.h>

#include <set>

#include "tests/cli/harness.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {
namespace {

TEST(Trace, shows_ranks_streams_and_collectives_that_overlap) {
  const ScratchFolder folder;
  ASSERT_EQ(run_uneven({"--set", "pipeline=sparse_dist", "--trace", folder.path("t.json")}).status,
            0);
  const nlohmann::json events =
      nlohmann::json::parse(contents_of(folder.path("t.json")))["traceEvents"];
  std::set<std::string> names;
  std::vector<nlohmann::json> id_exchanges;
  std::vector<nlohmann::json> vector_exchanges;
  for (const nlohmann::json& event : events) {
    if (event["ph"] == "M") names.insert(event["args"]["name"].get<std::string>());
    if (event["ph"] != "X" || event["cat"] != "collective") continue;
    if (event["name"] == "ids") id_exchanges.push_back(event);
    if (event["name"] == "outputs" || event["name"] == "gradients")
      vector_exchanges.push_back(event);
  }
  EXPECT_THAT(names, testing::UnorderedElementsAre("rank 0", "rank 1", "host", "main", "copy",
                                                   "dist", "control"));
  EXPECT_EQ(id_exchanges.size(), 2 * 6);

  const auto end_of = [](const nlohmann::json& event) {
    return event["ts"].get<double>() + event["dur"].get<double>();
  };
  int overlaps = 0;
  for (const nlohmann::json& ids : id_exchanges) {
    for (const nlohmann::json& vectors : vector_exchanges) {
      if (ids["ts"] < end_of(vectors) && vectors["ts"] < end_of(ids)) ++overlaps;
    }
  }
  EXPECT_GT(overlaps, 0);
}

TEST(Trace, takes_one_simulated_world) {
  const ScratchFolder folder;
  EXPECT_EQ(run_uneven({"--world", "1,2", "--trace", folder.path("t.json")}).status, 2);
  EXPECT_EQ(run_uneven({"--backend", "mpi", "--trace", folder.path("t.json")}).status, 2);
  EXPECT_FALSE(std::filesystem::exists(folder.path("t.json")));
}

}  // namespace
}  // namespace shardsim::test
