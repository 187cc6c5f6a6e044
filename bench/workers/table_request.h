#pragma once

#include <string>

#include "requests.h"
#include "shardsim/core/config.h"
#include "shardsim/core/names.h"

namespace shardsim::bench {

template <typename Enum>
[[nodiscard]] Enum choice_of(const std::string& name) {
  return parse_name<Enum>(name).value();
}

/// The few keys of a scenario's table that the comparisons vary.
[[nodiscard]] inline TableConfig table_of(const Json& keys) {
  TableConfig table{
      .name = keys.at("name"),
      .num_embeddings = keys.at("num_embeddings"),
      .embedding_dim = keys.at("embedding_dim"),
      .optimizer = {.type = choice_of<OptimizerType>(keys.value("optimizer", "sgd")),
                    .learning_rate = keys.value("learning_rate", 0.5F)},
      .sharding_type = choice_of<ShardingType>(keys.value("sharding_type", "table_wise")),
      .min_partition = keys.value("min_partition", 0),
      .pooling_factor = keys.value("bag_length", 1.0)};
  if (keys.contains("managed_collision")) {
    const Json& mch = keys.at("managed_collision");
    table.managed_collision = {
        .eviction_policy = choice_of<EvictionPolicy>(mch.at("eviction_policy")),
        .mch_size = mch.value("mch_size", 0),
        .eviction_interval = mch.at("eviction_interval"),
        .history = choice_of<CollisionHistory>(mch.value("history", "all"))};
  }
  return table;
}

}  // namespace shardsim::bench
