#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "shardsim/core/names.h"
#include "tests/collision/remap_harness.h"

namespace shardsim::remap_testing {
namespace {

TEST(GoldenMchTraces, EveryStepMatchesTorchRec) {
  const auto cases =
      nlohmann::json::parse(std::ifstream("fixtures/golden/mch-traces.json"))["cases"];
  ASSERT_EQ(cases.size(), 18);
  for (const auto& golden : cases) {
    ShardUnderTest mch(collision_table(
        golden["zch_size"],
        {.eviction_policy = parse_name<EvictionPolicy>(golden["policy"].get<std::string>()).value(),
         .input_hash_size = golden["input_hash_size"],
         .eviction_interval = golden["eviction_interval"],
         .decay_exponent = golden["decay_exponent"],
         .history = CollisionHistory::FirstBatch}));
    for (const auto& step : golden["steps"]) {
      const Remapped result = mch.step({step["ids"].get<Ids>()}, {.training = step["training"]});
      ASSERT_EQ(result.rows[0], step["remapped"].get<Ids>()) << step;
      ASSERT_EQ(result.reset, step["evicted"].get<Ids>()) << step;
    }
  }
}

}  // namespace
}  // namespace shardsim::remap_testing
