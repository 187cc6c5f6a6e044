#include "shardsim/scenario/limits.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

void require_short_name(const std::string& name, const char* list, std::size_t index,
                        const char* key) {
  if (count_of(name) <= kMaxNameBytes) return;
  throw ConfigError(fmt::format("{}[{}].{}", list, index, key),
                    fmt::format("the name {} has {} bytes; the limit is {}", excerpt(name),
                                name.size(), kMaxNameBytes),
                    "Shorten it.");
}

void require_short_names(const Scenario& scenario) {
  for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
    const TableConfig& table = scenario.embeddings.tables[i];
    require_short_name(table.name, "tables", i, "name");
    for (const std::string& feature : table.feature_names) {
      require_short_name(feature, "tables", i, "feature_names");
    }
  }
  for (std::size_t i = 0; i < scenario.pools.size(); ++i) {
    require_short_name(scenario.pools[i].name, "pools", i, "name");
    for (const PoolFeature& feature : scenario.pools[i].feature_max_lengths) {
      require_short_name(feature.name, "pools", i, "feature_max_lengths");
    }
  }
}

std::int64_t lookup_count_of(const Scenario& scenario) {
  std::int64_t count = 0;
  for (const TableConfig& table : scenario.embeddings.tables) {
    count += std::max<std::int64_t>(count_of(table.feature_names), 1);
  }
  for (const PoolConfig& pool : scenario.pools) count += count_of(pool.feature_max_lengths);
  return count;
}

}  // namespace

void require_within_limits(const Scenario& scenario) {
  constexpr const char* kSplitRemedy = "Split the model into several scenarios.";
  const std::int64_t table_count = count_of(scenario.embeddings.tables) + count_of(scenario.pools);
  if (table_count > kMaxTableCount) {
    throw ConfigError("tables",
                      fmt::format("the scenario has {} tables and pools; the limit is {}",
                                  table_count, kMaxTableCount),
                      kSplitRemedy);
  }
  if (const std::int64_t count = lookup_count_of(scenario); count > kMaxLookupCount) {
    throw ConfigError(
        "tables",
        fmt::format("the tables read {} features in all; the limit is {}", count, kMaxLookupCount),
        kSplitRemedy);
  }
  if (table_count * scenario.world_size > kMaxTablesTimesRanks) {
    throw ConfigError(
        "world_size",
        fmt::format("{} tables on {} ranks are too many to plan; the limit is {} for "
                    "their product",
                    table_count, scenario.world_size, kMaxTablesTimesRanks),
        fmt::format("Use at most {} ranks, or split the model into several scenarios.",
                    kMaxTablesTimesRanks / table_count));
  }
  require_short_names(scenario);
}

}  // namespace shardsim::sim
