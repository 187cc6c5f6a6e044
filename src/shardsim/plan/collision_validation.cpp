#include "shardsim/plan/collision_validation.h"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "shardsim/core/lookup.h"
#include "shardsim/core/names.h"

namespace shardsim::planning {
namespace {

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

}  // namespace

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

}  // namespace shardsim::planning
