#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/core/lookup.h"
#include "shardsim/core/text.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/scenario/format/keys.h"

namespace shardsim::sim {
namespace {

constexpr Bounds kBagLengthBounds{.max = 1 << 20};

void bag_length_key(Section& keys, SyntheticBags& bags, const SyntheticBags& base) {
  constexpr std::string_view kKey = "bag_length";
  if (!keys.reading()) {
    // A length that was given is held against a feature processor's limit; the default yields.
    if (bags.min_length != base.min_length || bags.max_length != base.max_length ||
        keys.was_given(kKey)) {
      keys.put(kKey, bags.min_length == bags.max_length
                         ? encode(bags.max_length)
                         : encode(std::vector{bags.min_length, bags.max_length}));
    }
    return;
  }
  std::vector<std::int64_t> range = {base.min_length, base.max_length};
  if (const Node* node = keys.take(kKey)) {
    decode(*node, keys.path_of(kKey), kBagLengthBounds, range);
    if (range.empty() || range.size() > 2 || range.front() > range.back()) {
      throw InputError(keys.path_of(kKey) + " is neither a length nor a range of lengths",
                       "Write one number, or [least, most].", node->location());
    }
  }
  bags.min_length = range.front();
  bags.max_length = range.back();
}

void synthetic_keys(Section& keys, SyntheticBags& bags, const SyntheticBags& base) {
  bag_length_key(keys, bags, base);
  keys.field("distribution", bags.distribution, base.distribution);
  keys.field("zipf_exponent", bags.zipf_exponent, base.zipf_exponent, {.max = 100});
  keys.field("id_range", bags.id_range, base.id_range);
  keys.field("samples_per_bag", bags.samples_per_bag, base.samples_per_bag, kAtLeastOne);
}

/// A path in a file is relative to that file, and one in an override to the working directory. It
/// is written in full, so that the text can be saved anywhere.
void data_path_key(Section& keys, Scenario& scenario) {
  namespace fs = std::filesystem;
  std::vector<std::string>& paths = scenario.data.paths;
  if (!keys.reading()) {
    for (std::string& path : paths) path = data_path_from(fs::current_path(), path);
    if (!paths.empty()) keys.put("path", paths.size() == 1 ? encode(paths[0]) : encode(paths));
    return;
  }
  const Node* node = keys.take("path");
  if (node == nullptr) return;
  decode(*node, keys.path_of("path"), {}, paths);
  const bool is_list = node->kind == Node::Kind::List;
  if (std::erase(paths, "") > 0 ? is_list : paths.empty()) {
    throw InputError("data.path is a list without a path, or with an empty one",
                     "Name a file, a folder or a glob in each entry.", node->location());
  }
  if (node->line == 0) return;
  for (std::string& path : paths)
    path = data_path_from(fs::path(scenario.path).parent_path(), path);
}

void column_keys(Section& keys, ColumnOptions& columns) {
  keys.field("label", columns.label, "");
  keys.field("label_threshold", columns.label_threshold, std::nullopt, kAnySign);
  keys.field("dense", columns.dense, {});
  keys.field("bag_separator", columns.bag_separator, "");
  keys.field("text_columns", columns.text_columns, {});
}

/// A column for each of the table's features, in their order, where "" is the usual one.
void weights_key(Section& keys, Scenario& scenario, std::size_t index) {
  constexpr std::string_view kKey = "weights";
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const std::vector<std::string> features = features_of(tables[index]);
  std::map<std::string, std::string>& named = scenario.data.weights;
  const auto column_of = [&](const std::string& feature) {
    return named.contains(feature) ? named[feature] : "";
  };
  std::vector<std::string> columns(features.size());
  if (!keys.reading()) {
    std::ranges::transform(features, columns.begin(), column_of);
    if (!tables[index].weighted || std::ranges::all_of(columns, &std::string::empty)) return;
    return keys.put(kKey, columns.size() == 1 ? encode(columns[0]) : encode(columns));
  }
  const Node* node = keys.take(kKey);
  const auto refuse = [&](const std::string& cause, const char* remedy) {
    throw InputError(keys.path_of(kKey) + cause, remedy, location_of(scenario, keys.path_of(kKey)));
  };
  if (node != nullptr) decode(*node, keys.path_of(kKey), {}, columns);
  if (!tables[index].weighted) {
    if (std::ranges::all_of(columns, &std::string::empty)) return;
    refuse(" names a column, but the table is not weighted", "Set weighted = true, or remove it.");
  }
  if (columns.size() != features.size()) {
    refuse(fmt::format(" has a length of {}, and feature_names of {}", columns.size(),
                       features.size()),
           "List a column for each feature, in the same order.");
  }
  for (std::size_t i = 0; i < features.size(); ++i) {
    const auto shares = [&](const TableConfig& other) {
      return other.weighted && std::ranges::count(features_of(other), features[i]) > 0;
    };
    if (columns[i] != column_of(features[i]) &&
        std::ranges::any_of(std::span(tables).first(index), shares)) {
      refuse(" differs from that of an earlier table with feature " + excerpt(features[i]),
             "An id has one weight, so name the same column in each weighted table that reads it.");
    }
    if (!columns[i].empty()) named[features[i]] = columns[i];
  }
}

void placement_keys(Section& keys, TableConfig& table) {
  const TableConfig base;
  keys.field("compute_kernel", table.compute_kernel, base.compute_kernel);
  keys.field("storage", table.storage, base.storage);
  keys.field("sharding_type", table.sharding_type, std::nullopt);
  keys.field("sharding_types", table.sharding_types, {});
  keys.field("ranks", table.ranks, {});
  keys.field("min_partition", table.min_partition, base.min_partition);
  keys.field("row_sizes", table.row_sizes, {});
  keys.field("row_capacities", table.row_capacities, {});
  keys.field("column_sizes", table.column_sizes, {});
  keys.derived_field("pooling_factor", table.pooling_factor, base.pooling_factor);
  keys.field("cache_load_factor", table.cache_load_factor, base.cache_load_factor, kFraction);
}

void collection_key(Section& keys, Scenario& scenario, const std::string& table) {
  std::string collection = collection_of(scenario, table);
  keys.field("collection", collection, "");
  if (!collection.empty()) scenario.collections[table] = collection;
}

void preferred_types_key(Section& keys, Scenario& scenario, const std::string& table) {
  auto& by_table = scenario.preferred_sharding_types;
  std::vector<ShardingType> types;
  if (by_table.contains(table)) types = by_table.at(table);
  keys.field("preferred_sharding_types", types, {});
  if (!types.empty()) by_table[table] = types;
}

/// Lets an error in an inherited value point at the line that gave it.
void inherit_locations(KeyLocations& locations, const std::string& from, const std::string& to) {
  for (auto key = locations.lower_bound(from);
       key != locations.end() && key->first.starts_with(from); ++key) {
    locations.emplace(to + key->first.substr(from.size()), key->second);
  }
}

}  // namespace

void optimizer_keys(Section& keys, OptimizerConfig& config, const OptimizerConfig& base) {
  keys.alias("lr", "learning_rate");
  keys.field("type", config.type, base.type);
  keys.field("learning_rate", config.learning_rate, base.learning_rate);
  keys.field("eps", config.eps, base.eps);
  keys.field("beta1", config.beta1, base.beta1);
  keys.field("beta2", config.beta2, base.beta2);
  keys.field("weight_decay", config.weight_decay, base.weight_decay);
  keys.field("weight_decay_mode", config.weight_decay_mode, base.weight_decay_mode);
  keys.field("momentum", config.momentum, base.momentum);
  keys.field("eta", config.eta, base.eta);
  keys.field("max_gradient", config.max_gradient, base.max_gradient);
  keys.field("max_norm", config.max_norm, base.max_norm);
  keys.field("stochastic_rounding", config.stochastic_rounding, base.stochastic_rounding);
}

void collision_keys(Section& keys, ManagedCollisionConfig& config) {
  const ManagedCollisionConfig base;
  if (const Node* node = keys.peek("zch_size")) {
    throw InputError(keys.path_of("zch_size") + " is not set directly",
                     "It is num_embeddings - mch_size; set those two.", node->location());
  }
  keys.field("kind", config.kind, base.kind);
  const bool is_mch = config.kind == CollisionKind::Mch;
  keys.field("eviction_policy", config.eviction_policy,
             is_mch ? base.eviction_policy : EvictionPolicy::None);
  keys.field("input_hash_size", config.input_hash_size, base.input_hash_size);
  keys.field("read_only_features", config.read_only_features, {});
  keys.field("mch_size", config.mch_size, base.mch_size);
  keys.field("eviction_interval", config.eviction_interval, base.eviction_interval, kAtLeastOne);
  keys.field("decay_exponent", config.decay_exponent, base.decay_exponent);
  keys.field("history", config.history, base.history);
  keys.field("filter", config.filter, base.filter);
  keys.only_when(config.filter == AdmissionFilter::Dynamic, R"(filter is "dynamic")", [&] {
    keys.field("filter_threshold", config.filter_threshold, base.filter_threshold);
  });
  keys.only_when(config.filter == AdmissionFilter::Probabilistic, R"(filter is "probabilistic")",
                 [&] {
                   keys.field("filter_probability", config.filter_probability,
                              base.filter_probability, kFraction);
                 });
  keys.field("total_num_buckets", config.total_num_buckets, base.total_num_buckets);
  keys.field("max_probe", config.max_probe, base.max_probe, kAtLeastOne);
  keys.field("single_ttl", config.single_ttl, base.single_ttl);
  keys.field("per_feature_ttl", config.per_feature_ttl, {});
  keys.field("disable_fallback", config.disable_fallback, base.disable_fallback);
  keys.field("opt_in_prob", config.opt_in_prob, base.opt_in_prob, {-1, 100});
  keys.field("percent_reserved_slots", config.percent_reserved_slots, base.percent_reserved_slots,
             {.max = 100});
}

void feature_processor_keys(Section& keys, FeatureProcessorConfig& config) {
  const FeatureProcessorConfig base;
  keys.alias("lr", "learning_rate");
  keys.required("max_length", config.max_length, kAtLeastOne);
  keys.field("truncate", config.truncate, base.truncate);
  keys.field("learning_rate", config.learning_rate, base.learning_rate);
}

void shape_keys(Section& keys, TableConfig& table) {
  const TableConfig base;
  keys.required("name", table.name);
  keys.required("num_embeddings", table.num_embeddings, kAtLeastOne);
  keys.required("embedding_dim", table.embedding_dim, kAtLeastOne);
  keys.field("feature_names", table.feature_names, {});
  keys.field("pooling", table.pooling, base.pooling);
  keys.alias("is_weighted", "weighted");
  keys.field("weighted", table.weighted, base.weighted);
  keys.field("data_type", table.data_type, base.data_type);
  keys.field("weight_init_min", table.weight_init_min, std::nullopt, kAnySign);
  keys.field("weight_init_max", table.weight_init_max, std::nullopt, kAnySign);
  keys.derived_field("bounds_check", table.bounds_check, base.bounds_check);
  keys.field("use_index_dedup", table.use_index_dedup, base.use_index_dedup);
}

void qcomms_keys(Section& keys, QuantizedCommsConfig& config) {
  const QuantizedCommsConfig base;
  keys.field("forward_precision", config.forward_precision, base.forward_precision);
  keys.field("backward_precision", config.backward_precision, base.backward_precision);
  keys.field("forward_loss_scale", config.forward_loss_scale, base.forward_loss_scale);
  keys.field("backward_loss_scale", config.backward_loss_scale, base.backward_loss_scale);
}

void table_keys(Section& top, Scenario& scenario) {
  std::vector<TableConfig>& tables = scenario.embeddings.tables;
  OptimizerConfig optimizer = tables.empty() ? OptimizerConfig() : tables.front().optimizer;
  top.child("optimizer", [&](Section& keys) { optimizer_keys(keys, optimizer, {}); });

  SyntheticBags bags;
  top.child("data", [&](Section& keys) {
    keys.field("format", scenario.data.format, DataFormat::Guess);
    data_path_key(keys, scenario);
    column_keys(keys, scenario.data.columns);
    keys.field("sort_by", scenario.data.sort_by, {});
    keys.field("shuffle_keys", scenario.data.shuffle_keys, false);
    if (keys.reading()) synthetic_keys(keys, bags, {});
  });

  top.list("tables", tables, [&](Section& keys, std::size_t i) {
    TableConfig& table = tables[i];
    scenario.data.tables.resize(tables.size());
    shape_keys(keys, table);
    weights_key(keys, scenario, i);
    collection_key(keys, scenario, table.name);
    placement_keys(keys, table);
    preferred_types_key(keys, scenario, table.name);
    synthetic_keys(keys, scenario.data.tables[i], bags);
    keys.child("optimizer", [&](Section& own) { optimizer_keys(own, table.optimizer, optimizer); });
    keys.optional_child("managed_collision", table.managed_collision, collision_keys);
    keys.optional_child("feature_processor", table.feature_processor, feature_processor_keys);
    inherit_locations(scenario.locations, "optimizer.", keys.path_of("optimizer."));
    inherit_locations(scenario.locations, "data.", keys.path_of(""));
  });
}

}  // namespace shardsim::sim
