// Each check throws ConfigError with the key at fault, which `preflight` turns into a line.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/pool_plan.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/limits.h"
#include "shardsim/scenario/scenario.h"
#include "shardsim/scenario/suggest.h"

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

constexpr const char* kOutOfRangeRemedy =
    R"(Keep ids below num_embeddings, or set the table's bounds_check to "replace" or "modulo".)";
constexpr const char* kLongBagRemedy =
    "Shorten the bags, raise max_length, or set truncate = true in the feature processor.";

bool refuses_bad_ids(const TableConfig& table) {
  return !table.managed_collision && table.bounds_check == BoundsCheck::Error;
}

bool refuses_length(const TableConfig& table, std::int64_t length) {
  const auto& processor = table.feature_processor;
  return processor && !processor->truncate && length > processor->max_length;
}

void check_world_and_workload(const Scenario& scenario) {
  const World world = world_of(scenario);
  if (world.size < 1 || world.size > kMaxWorldSize) {
    throw ConfigError("world_size", fmt::format("a world cannot have {} ranks", world.size),
                      fmt::format("Choose from 1 to {}.", kMaxWorldSize));
  }
  if (world.local_size < 1 || world.size % world.local_size != 0) {
    throw ConfigError("local_world_size",
                      fmt::format("local_world_size {} does not divide world_size {}",
                                  world.local_size, world.size),
                      "Choose a divisor, or leave it out to put all ranks on one host.");
  }
  if (scenario.embeddings.tables.empty() && scenario.pools.empty()) {
    throw ConfigError("tables", "the scenario has no tables",
                      "Add [[tables]] with a name, num_embeddings and embedding_dim.");
  }
  if (scenario.steps < 0) {
    throw ConfigError("steps", "steps is negative", "Give the number of steps to run.");
  }
  if (scenario.batch_sizes.empty() || std::ranges::min(scenario.batch_sizes) < 0) {
    throw ConfigError("batch_size", "batch_size is empty or negative",
                      "Give the samples per rank, or a list that cycles over the ranks.");
  }
}

void check_faulty_rank(const Scenario& scenario, const std::string& key, Rank rank) {
  if (rank < scenario.world_size) return;
  throw ConfigError(
      "faults." + key,
      fmt::format("{} is {}, but the world has ranks 0 to {}", key, rank, scenario.world_size - 1),
      "Run on a larger world, or choose another rank.");
}

void check_pools(const Scenario& scenario) {
  std::set<std::string> names;
  for (std::size_t i = 0; i < scenario.pools.size(); ++i) {
    const PoolConfig& pool = scenario.pools[i];
    try {
      if (!names.insert(pool.name).second) {
        throw ConfigError("name", "another pool has the same name", "Rename one.");
      }
      static_cast<void>(plan_pool(pool, world_of(scenario)));
    } catch (const ConfigError& error) {
      throw ConfigError(fmt::format("pools[{}].{}", i, error.key()),
                        fmt::format("pool {}: {}", excerpt(pool.name), error.cause()),
                        error.remedy());
    }
  }
}

void check_synthetic_bags(const Scenario& scenario, std::size_t index) {
  const TableConfig& table = scenario.embeddings.tables[index];
  const SyntheticBags bags = synthetic_bags_of(scenario, index);
  const std::string path = fmt::format("tables[{}]", index);
  if (bags.min_length < 0 || bags.min_length > bags.max_length || bags.samples_per_bag < 1 ||
      bags.id_range < 0 || !(bags.zipf_exponent >= 0)) {
    throw ConfigError(path,
                      fmt::format("table {} has bags that cannot be drawn", excerpt(table.name)),
                      "Check bag_length, samples_per_bag, id_range and zipf_exponent.");
  }
  if (refuses_bad_ids(table) && bags.id_range > table.num_embeddings) {
    throw ConfigError(path + ".id_range",
                      fmt::format("id_range is {}, but table {} has {} rows", bags.id_range,
                                  excerpt(table.name), table.num_embeddings),
                      kOutOfRangeRemedy);
  }
  const SyntheticBags base;
  const bool is_given = scenario.locations.contains(path + ".bag_length") ||
                        bags.min_length != base.min_length || bags.max_length != base.max_length;
  if (is_given && refuses_length(table, bags.max_length)) {
    throw ConfigError(
        path + ".bag_length",
        fmt::format("feature {} has bags of up to {} ids, but the max_length of table {} is {}",
                    excerpt(table.feature_names.empty() ? table.name : table.feature_names.front()),
                    bags.max_length, excerpt(table.name), table.feature_processor->max_length),
        kLongBagRemedy);
  }
}

/// One feature of one literal batch.
class LiteralCheck {
 public:
  LiteralCheck(const Scenario& scenario, std::size_t batch, const InputFeature& feature)
      : tables_(scenario.embeddings.tables),
        batch_(scenario.batches[batch]),
        index_(batch),
        feature_(feature),
        literal_(batch_.features.at(feature.name)) {}

  void run() const {
    check_samples();
    check_weights();
    for (const std::size_t table : feature_.tables) {
      for (std::size_t bag = 0; bag < literal_.bags.size(); ++bag) check_bag(tables_[table], bag);
    }
  }

 private:
  [[noreturn]] void refuse(std::string_view key, const std::string& cause,
                           const std::string& remedy) const {
    throw ConfigError(fmt::format("batches[{}].{}.{}", index_, key, feature_.name),
                      fmt::format("step {}, rank {}, feature {}: {}", batch_.step, batch_.rank,
                                  excerpt(feature_.name), cause),
                      remedy);
  }

  void check_samples() const {
    if (sample_count_of(literal_) != sample_count_of(batch_)) {
      refuse("features",
             fmt::format("it has {} samples, but feature {} has {}", sample_count_of(literal_),
                         excerpt(batch_.features.begin()->first), sample_count_of(batch_)),
             "Give each feature one bag per sample ([] is an empty one), or inverse_indices.");
    }
    for (const std::int64_t bag : literal_.inverse_indices) {
      if (bag >= 0 && bag < count_of(literal_.bags)) continue;
      refuse("inverse_indices",
             fmt::format("a sample uses bag {}, but there are {}", bag, literal_.bags.size()),
             "Number the bags from 0.");
    }
  }

  void check_weights() const {
    if (literal_.weights.empty()) return;
    if (!feature_.weighted) {
      refuse("weights", "it has weights, but no weighted table reads it",
             "Set weighted = true on the table, or remove the weights.");
    }
    constexpr const char* kRemedy = "Give one weight for each id, in lists shaped like the bags.";
    if (literal_.weights.size() != literal_.bags.size()) {
      refuse("weights",
             fmt::format("it has {} bags, but weights for {}", literal_.bags.size(),
                         literal_.weights.size()),
             kRemedy);
    }
    for (std::size_t bag = 0; bag < literal_.bags.size(); ++bag) {
      if (literal_.weights[bag].size() == literal_.bags[bag].size()) continue;
      refuse("weights",
             fmt::format("{} has {} ids, but {} weights", bag_name(bag), literal_.bags[bag].size(),
                         literal_.weights[bag].size()),
             kRemedy);
    }
  }

  void check_bag(const TableConfig& table, std::size_t bag) const {
    const std::vector<std::int64_t>& ids = literal_.bags[bag];
    if (refuses_length(table, count_of(ids))) {
      refuse("features",
             fmt::format("{} has {} ids, but the max_length of table {} is {}", bag_name(bag),
                         ids.size(), excerpt(table.name), table.feature_processor->max_length),
             kLongBagRemedy);
    }
    if (!refuses_bad_ids(table)) return;
    for (const std::int64_t id : ids) {
      if (id >= 0 && id < table.num_embeddings) continue;
      refuse("features",
             fmt::format("{} has id {}, but table {} has rows 0 to {}", bag_name(bag), id,
                         excerpt(table.name), table.num_embeddings - 1),
             kOutOfRangeRemedy);
    }
  }

  [[nodiscard]] std::string bag_name(std::size_t bag) const {
    return fmt::format("{} {}", literal_.inverse_indices.empty() ? "sample" : "bag", bag);
  }

  const std::vector<TableConfig>& tables_;
  const LiteralBatch& batch_;
  std::size_t index_;
  const InputFeature& feature_;
  const LiteralFeature& literal_;
};

void check_literal_places(const Scenario& scenario) {
  std::set<std::pair<std::int64_t, Rank>> places;
  for (std::size_t i = 0; i < scenario.batches.size(); ++i) {
    const LiteralBatch& batch = scenario.batches[i];
    const std::string path = fmt::format("batches[{}]", i);
    if (batch.rank < 0 || batch.rank >= scenario.world_size) {
      throw ConfigError(path + ".rank",
                        fmt::format("a batch is for rank {}, but the world has ranks 0 to {}",
                                    batch.rank, scenario.world_size - 1),
                        "Run on a larger world, or give the batch to another rank.");
    }
    if (batch.step < 0) {
      throw ConfigError(path + ".step", "a batch's step is negative", "Number the steps from 0.");
    }
    if (!places.emplace(batch.step, batch.rank).second) {
      throw ConfigError(
          path, fmt::format("step {} has a second batch for rank {}", batch.step, batch.rank),
          "Merge them, or give each its own step or rank.");
    }
  }
}

void check_literal_features(const Scenario& scenario) {
  std::map<std::string, InputFeature> features;
  std::vector<std::string> names;
  for (const InputFeature& feature : input_features_of(scenario)) {
    features[feature.name] = feature;
    names.push_back(feature.name);
  }
  for (std::size_t i = 0; i < scenario.batches.size(); ++i) {
    for (const auto& given : scenario.batches[i].features) {
      const auto feature = features.find(given.first);
      if (feature == features.end()) {
        throw ConfigError(fmt::format("batches[{}].features.{}", i, given.first),
                          "no table reads feature " + excerpt(given.first),
                          suggest_name(given.first, names));
      }
      LiteralCheck(scenario, i, feature->second).run();
    }
  }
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

void preflight(const Scenario& scenario) {
  try {
    check_world_and_workload(scenario);
    require_within_limits(scenario);
    check_faulty_rank(scenario, "slow_rank", scenario.faults.slow_rank);
    check_faulty_rank(scenario, "dead_rank", scenario.faults.dead_rank);
    check_pools(scenario);
    static_cast<void>(make_plan(embeddings_of(scenario), world_of(scenario)));
    if (!scenario.batches.empty()) {
      check_literal_places(scenario);
      check_literal_features(scenario);
    } else if (!reads_file(scenario)) {
      for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
        check_synthetic_bags(scenario, i);
      }
    }
  } catch (const ConfigError& error) {
    throw InputError(error.cause(), error.remedy(), location_of(scenario, error.key()));
  }
  if (!scenario.checkpoint) return;
  const Scenario resumed = resumed_scenario(scenario);
  try {
    preflight(resumed);
  } catch (const InputError& error) {
    throw InputError(error.cause() + " (after the checkpoint)", error.remedy(), error.location());
  }
}

}  // namespace shardsim::sim
