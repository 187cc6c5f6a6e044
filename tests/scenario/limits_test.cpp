// A plan at these limits takes too long for a test, so only the check itself is asked.
#include "shardsim/scenario/limits.h"

#include <gmock/gmock.h>

namespace shardsim::sim {
namespace {

auto is_refused_for(const char* words) {
  return testing::ThrowsMessage<ConfigError>(testing::HasSubstr(words));
}

TEST(Limits, tables_and_pools_count_together) {
  Scenario scenario;
  scenario.embeddings.tables.resize(16'384);
  EXPECT_NO_THROW(require_within_limits(scenario));
  scenario.pools.resize(1);
  EXPECT_THAT([&] { preflight(scenario); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("the limit is 16384")));
}

TEST(Limits, features_count_once_for_each_table_that_reads_them) {
  Scenario scenario;
  scenario.embeddings.tables.assign(2, {.feature_names = std::vector<std::string>(32'768, "f")});
  EXPECT_NO_THROW(require_within_limits(scenario));
  scenario.embeddings.tables.emplace_back();
  EXPECT_THAT([&] { require_within_limits(scenario); }, is_refused_for("65537 features"));
}

TEST(Limits, many_tables_allow_fewer_ranks) {
  Scenario scenario{.world_size = 8192};
  scenario.embeddings.tables.resize(4096);
  EXPECT_NO_THROW(require_within_limits(scenario));
  ++scenario.world_size;
  EXPECT_THAT([&] { require_within_limits(scenario); }, is_refused_for("at most 8192 ranks"));
}

}  // namespace
}  // namespace shardsim::sim
