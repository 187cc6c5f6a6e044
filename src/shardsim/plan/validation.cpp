#include "shardsim/plan/validation.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <vector>

#include "shardsim/core/half.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/names.h"
#include "shardsim/plan/constraints.h"
#include "shardsim/plan/replication.h"

namespace shardsim {
namespace {

using planning::ConfigSection;
using planning::find_repeat;

constexpr std::int64_t kMaxWorldSize = std::int64_t{1} << 20;
constexpr std::int64_t kMaxEmbeddingDim = std::int64_t{1} << 20;
/// With two optimizer states an element takes 12 bytes, and a table's bytes must fit in 63 bits.
constexpr std::int64_t kMaxTableElements = std::int64_t{1} << 59;
/// Positions travel as floats, which count exactly this far.
constexpr std::int64_t kMaxPositionCount = std::int64_t{1} << 24;

void require_divisor(const ConfigSection& section, std::string_view key, std::int32_t value,
                     std::int32_t world_size) {
  if (value > 0 && world_size % value == 0) return;
  throw section.error(
      key, fmt::format("{} is {}, which does not divide world_size {}", key, value, world_size),
      fmt::format("Use a divisor of {}, or leave it out.", world_size));
}

void validate_world(const ReplicationConfig& replication, World world) {
  const ConfigSection top("");
  top.require_between("world_size", world.size, 1, kMaxWorldSize);
  require_divisor(top, "local_world_size", world.local_size, world.size);
  const ConfigSection section("replication.");
  if (replication.sharding_group_size != 0) {
    require_divisor(section, "sharding_group_size", replication.sharding_group_size, world.size);
  }
  section.require_at_least("sync_interval", replication.sync_interval, 0);
}

void validate_topology(const Topology& topology) {
  const ConfigSection section("topology.");
  constexpr double kGibPerByte = 0x1p-30;
  if (topology.hbm_bytes) {
    section.require_positive("hbm_gib", static_cast<double>(*topology.hbm_bytes) * kGibPerByte);
  }
  if (topology.ddr_bytes) {
    section.require_not_negative("ddr_gib", static_cast<double>(*topology.ddr_bytes) * kGibPerByte);
  }
  const double reserved = topology.reserved_fraction;
  section.require_number("reserved_fraction", reserved, reserved >= 0 && reserved < 1,
                         "a fraction that is at least 0 and below 1");
  section.require_positive("hbm_bandwidth", topology.hbm_bandwidth);
  section.require_positive("ddr_bandwidth", topology.ddr_bandwidth);
  section.require_positive("hbm_to_ddr_bandwidth", topology.hbm_to_ddr_bandwidth);
  section.require_positive("intra_host_bandwidth", topology.intra_host_bandwidth);
  section.require_positive("inter_host_bandwidth", topology.inter_host_bandwidth);
  section.require_at_least("batch_size", topology.batch_size, 1);
}

void validate_optimizer(const ConfigSection& section, const OptimizerConfig& optimizer) {
  const auto require_decay_rate = [&](std::string_view key, float value) {
    section.require_number(key, value, value >= 0 && value < 1,
                           "a number that is at least 0 and below 1");
  };
  section.require_not_negative("learning_rate", optimizer.learning_rate);
  section.require_not_negative("eps", optimizer.eps);
  require_decay_rate("beta1", optimizer.beta1);
  require_decay_rate("beta2", optimizer.beta2);
  section.require_not_negative("weight_decay", optimizer.weight_decay);
  section.require_not_negative("momentum", optimizer.momentum);
  section.require_not_negative("eta", optimizer.eta);
  section.require_not_negative("max_gradient", optimizer.max_gradient);
  section.require_not_negative("max_norm", optimizer.max_norm);
}

void validate_shape(const ConfigSection& section, const TableConfig& table) {
  section.require_at_least("num_embeddings", table.num_embeddings, 1);
  section.require_between("embedding_dim", table.embedding_dim, 1, kMaxEmbeddingDim);
  if (table.num_embeddings > kMaxTableElements / table.embedding_dim) {
    throw section.error(
        "num_embeddings",
        fmt::format("{} rows of {} columns are more than 64-bit byte counts can describe",
                    table.num_embeddings, table.embedding_dim),
        fmt::format("Use at most {} rows at this width.", kMaxTableElements / table.embedding_dim));
  }
  if (table.data_type == Precision::Bf16) {
    throw section.error("data_type", "data_type is bf16, which only qcomms can use",
                        "Use fp32 or fp16.");
  }
}

void validate_initial_range(const ConfigSection& section, const TableConfig& table) {
  if (!table.weight_init_min && !table.weight_init_max) return;
  const auto bound = static_cast<float>(std::sqrt(1 / static_cast<double>(table.num_embeddings)));
  const double least = table.weight_init_min.value_or(-bound);
  const double most = table.weight_init_max.value_or(bound);
  const auto require_storable = [&](std::string_view key, double value) {
    const bool half = table.data_type == Precision::Fp16;
    section.require_number(
        key, value, !half || std::abs(value) <= kMaxFp16,
        half ? "a number that fp16 can hold, within 65504 of 0" : "a finite number");
  };
  require_storable("weight_init_min", least);
  require_storable("weight_init_max", most);
  if (least <= most) return;
  throw section.error(
      table.weight_init_min ? "weight_init_min" : "weight_init_max",
      fmt::format("weight_init_min {:g} is above weight_init_max {:g}", least, most),
      "Give both, with the minimum no greater than the maximum.");
}

void validate_pooling(const ConfigSection& section, const TableConfig& table) {
  const bool sequence = table.pooling == Pooling::None;
  if (sequence && table.weighted) {
    throw section.error("weighted", "a sequence table (pooling none) has no sum to weight",
                        "Remove weighted, or pool by sum or mean.");
  }
  if (sequence && table.feature_processor) {
    throw section.error("feature_processor",
                        "a sequence table (pooling none) has no sum for position weights to weight",
                        "Remove feature_processor, or pool by sum or mean.");
  }
  if (!sequence && table.use_index_dedup) {
    throw section.error("use_index_dedup",
                        fmt::format("use_index_dedup is for sequence tables, but pooling is {}",
                                    name_of(table.pooling)),
                        "Remove use_index_dedup, or set pooling to none.");
  }
  if (const auto& processor = table.feature_processor) {
    const ConfigSection inner = section.within("feature_processor.");
    inner.require_between("max_length", processor->max_length, 1, kMaxPositionCount);
    inner.require_not_negative("learning_rate", processor->learning_rate);
  }
}

void validate_policy(const ConfigSection& section, const ManagedCollisionConfig& collision) {
  const EvictionPolicy policy = collision.eviction_policy;
  const auto require = [&](bool fits, const char* remedy) {
    if (fits) return;
    throw section.error(
        "eviction_policy",
        fmt::format("{} has no eviction_policy {}", name_of(collision.kind), name_of(policy)),
        remedy);
  };
  const bool counts = policy == EvictionPolicy::Lfu || policy == EvictionPolicy::DistanceLfu;
  switch (collision.kind) {
    case CollisionKind::Mch:
      return require(counts || policy == EvictionPolicy::Lru, "Use lfu, lru or distance_lfu.");
    case CollisionKind::Mpzch:
      return require(!counts, "Use none, single_ttl, per_feature_ttl or lru.");
    case CollisionKind::Hash:
      return require(policy == EvictionPolicy::None, "Remove it: plain hashing evicts nothing.");
  }
}

/// Refuses a policy or a key that belongs to another kind.
void validate_kind(const ConfigSection& section, const ManagedCollisionConfig& collision) {
  validate_policy(section, collision);
  const ManagedCollisionConfig defaults;
  const char* owner = "";
  const auto require_unset = [&](std::string_view key, auto field) {
    if (collision.*field == defaults.*field) return;
    throw section.error(key, fmt::format("{} does nothing under {}", key, name_of(collision.kind)),
                        fmt::format("Remove it, or set kind to {}.", owner));
  };
  using Config = ManagedCollisionConfig;
  if (collision.kind == CollisionKind::Hash) {
    owner = "mch or mpzch";
    require_unset("input_hash_size", &Config::input_hash_size);
  }
  if (collision.kind != CollisionKind::Mpzch) {
    owner = "mpzch";
    require_unset("total_num_buckets", &Config::total_num_buckets);
    require_unset("max_probe", &Config::max_probe);
    require_unset("single_ttl", &Config::single_ttl);
    require_unset("per_feature_ttl", &Config::per_feature_ttl);
    require_unset("disable_fallback", &Config::disable_fallback);
    require_unset("opt_in_prob", &Config::opt_in_prob);
    require_unset("percent_reserved_slots", &Config::percent_reserved_slots);
  }
  if (collision.kind != CollisionKind::Mch) {
    owner = "mch";
    require_unset("mch_size", &Config::mch_size);
    require_unset("eviction_interval", &Config::eviction_interval);
    require_unset("decay_exponent", &Config::decay_exponent);
    require_unset("history", &Config::history);
    require_unset("filter", &Config::filter);
    require_unset("filter_threshold", &Config::filter_threshold);
    require_unset("filter_probability", &Config::filter_probability);
  }
}

void validate_mch(const ConfigSection& section, const TableConfig& table) {
  const ManagedCollisionConfig& collision = *table.managed_collision;
  section.require_between("mch_size", collision.mch_size, 0, table.num_embeddings - 1);
  section.require_at_least("eviction_interval", collision.eviction_interval, 1);
  section.require_not_negative("decay_exponent", collision.decay_exponent);
  section.require_not_negative("filter_threshold", collision.filter_threshold);
  const double probability = collision.filter_probability;
  section.require_number("filter_probability", probability, probability >= 0 && probability <= 1,
                         "a probability from 0 to 1");
}

void validate_mpzch(const ConfigSection& section, const TableConfig& table) {
  const ManagedCollisionConfig& collision = *table.managed_collision;
  section.require_between("total_num_buckets", collision.total_num_buckets, 0,
                          table.num_embeddings);
  section.require_at_least("max_probe", collision.max_probe, 1);
  section.require_at_least("single_ttl", collision.single_ttl, 0);
  section.require_between("opt_in_prob", collision.opt_in_prob, -1, 100);
  section.require_between("percent_reserved_slots", collision.percent_reserved_slots, 0, 100);
  for (const std::int64_t ttl : collision.per_feature_ttl) {
    section.require_at_least("per_feature_ttl", ttl, 0);
  }
  const std::size_t feature_count = std::max<std::size_t>(table.feature_names.size(), 1);
  if (collision.eviction_policy == EvictionPolicy::PerFeatureTtl) {
    if (collision.per_feature_ttl.size() == feature_count) return;
    throw section.error("per_feature_ttl",
                        fmt::format("per_feature_ttl has {} entries for {} features",
                                    collision.per_feature_ttl.size(), feature_count),
                        "Give one for each of feature_names, in the same order.");
  }
  if (collision.per_feature_ttl.empty()) return;
  throw section.error("per_feature_ttl",
                      fmt::format("per_feature_ttl does nothing under eviction_policy {}",
                                  name_of(collision.eviction_policy)),
                      "Remove it, or set eviction_policy to per_feature_ttl.");
}

/// `outer` is the table's own section.
void validate_collision(const ConfigSection& outer, const TableConfig& table,
                        std::int32_t replica_count) {
  if (replica_count > 1) {
    throw outer.error("managed_collision",
                      fmt::format("managed collision cannot have {} replicas: each copy would give "
                                  "a row to a different id",
                                  replica_count),
                      "Remove replication.sharding_group_size, or this table's managed_collision.");
  }
  const ConfigSection section = outer.within("managed_collision.");
  const ManagedCollisionConfig& collision = *table.managed_collision;
  validate_kind(section, collision);
  section.require_at_least("input_hash_size", collision.input_hash_size, 0);
  section.require_distinct_names("read_only_features", collision.read_only_features);
  for (const std::string& name : collision.read_only_features) {
    if (std::ranges::count(features_of(table), name) > 0) continue;
    throw section.error(
        "read_only_features",
        fmt::format("read_only_features lists {:?}, which the table does not read", name),
        "List only names from feature_names.");
  }
  if (collision.kind == CollisionKind::Mch) validate_mch(section, table);
  if (collision.kind == CollisionKind::Mpzch) validate_mpzch(section, table);
}

void validate_table(const ConfigSection& section, const TableConfig& table, World world,
                    World group) {
  if (table.name.empty()) throw section.error("name", "the name is empty", "Name the table.");
  validate_shape(section, table);
  section.require_distinct_names("feature_names", table.feature_names);
  validate_initial_range(section, table);
  validate_pooling(section, table);
  validate_optimizer(section.within("optimizer."), table.optimizer);
  if (table.managed_collision) validate_collision(section, table, world.size / group.size);
  section.require_not_negative("pooling_factor", table.pooling_factor);
  const double cached = table.cache_load_factor;
  section.require_number("cache_load_factor", cached, cached > 0 && cached <= 1,
                         "a fraction above 0 and at most 1");
  planning::validate_sharding_keys(section, table, world, group);
}

void validate_table_names(const std::vector<TableConfig>& tables) {
  const std::int64_t repeat =
      find_repeat(tables, [](const TableConfig& table) -> std::string_view { return table.name; });
  if (repeat < 0) return;
  throw ConfigSection(tables[repeat], repeat)
      .error("name", "another table has the same name",
             "Rename one. To share a table, list several feature_names in it.");
}

/// A shared feature's outputs are named "feature@table", which another name could spell too.
void validate_output_names(const std::vector<TableConfig>& tables) {
  const auto has_at = [](const std::string& name) { return name.find('@') != std::string::npos; };
  if (std::ranges::none_of(tables, [&](const TableConfig& table) {
        return has_at(table.name) || std::ranges::any_of(table.feature_names, has_at);
      })) {
    return;
  }
  const std::vector<Lookup> lookups = lookups_of(tables);
  const std::int64_t repeat = find_repeat(
      lookups, [](const Lookup& lookup) -> std::string_view { return lookup.output_name; });
  if (repeat < 0) return;
  const Lookup& lookup = lookups[repeat];
  throw ConfigSection(tables[lookup.table], lookup.table)
      .error("feature_names", fmt::format("two outputs would be named {:?}", lookup.output_name),
             "Rename the feature or table that has an @ in its name.");
}

}  // namespace

void validate(const EmbeddingsConfig& config, World world) {
  validate_world(config.replication, world);
  validate_topology(config.topology);
  ConfigSection("").require_at_least("flat_shard_limit_bytes", config.flat_shard_limit_bytes, 0);
  const ConfigSection qcomms("qcomms.");
  qcomms.require_positive("forward_loss_scale", config.qcomms.forward_loss_scale);
  qcomms.require_positive("backward_loss_scale", config.qcomms.backward_loss_scale);

  const World group = sharding_group_shape(config.replication, world);
  for (std::int64_t index = 0; index < count_of(config.tables); ++index) {
    const TableConfig& table = config.tables[index];
    validate_table(ConfigSection(table, index), table, world, group);
  }
  validate_table_names(config.tables);
  validate_output_names(config.tables);
}

}  // namespace shardsim
