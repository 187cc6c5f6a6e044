#include "shardsim/scenario/format/format.h"

#include <charconv>
#include <cmath>

#include "shardsim/core/text.h"
#include "shardsim/os/format_error.h"
#include "shardsim/readers/line_reader.h"
#include "shardsim/scenario/format/keys.h"
#include "shardsim/scenario/limits.h"

namespace shardsim::sim {
namespace {

void replication_keys(Section& keys, ReplicationConfig& config) {
  const ReplicationConfig base;
  keys.field("sharding_group_size", config.sharding_group_size, base.sharding_group_size);
  keys.field("sync_interval", config.sync_interval, base.sync_interval);
  keys.field("use_inter_host_allreduce", config.use_inter_host_allreduce,
             base.use_inter_host_allreduce);
}

void gib_key(Section& keys, std::string_view key, std::optional<std::int64_t>& bytes,
             std::optional<double> fallback = {}) {
  constexpr double kGib = 0x1p30;
  std::optional<double> gib;
  if (bytes) gib = static_cast<double>(*bytes) / kGib;
  keys.field(key, gib, fallback, {.max = 0x1p32});
  if (gib) bytes = std::llround(*gib * kGib);
}

/// A GPU of NVIDIA's DGX hosts, from their data sheets: HBM, PCIe, NVLink, and one network card.
struct TopologyPreset {
  std::string_view name;
  double hbm_gib = 0;
  Topology bandwidths;
};

const TopologyPreset& topology_preset(const std::string& name, const std::string& path,
                                      const SourceLocation& location) {
  static const std::array<TopologyPreset, 3> presets = {{{"a100",
                                                          80,
                                                          {.hbm_bandwidth = 1899,
                                                           .hbm_to_ddr_bandwidth = 30,
                                                           .intra_host_bandwidth = 559,
                                                           .inter_host_bandwidth = 23}},
                                                         {"a100-40gb",
                                                          40,
                                                          {.hbm_bandwidth = 1448,
                                                           .hbm_to_ddr_bandwidth = 30,
                                                           .intra_host_bandwidth = 559,
                                                           .inter_host_bandwidth = 23}},
                                                         {"h100",
                                                          80,
                                                          {.hbm_bandwidth = 3120,
                                                           .hbm_to_ddr_bandwidth = 60,
                                                           .intra_host_bandwidth = 838,
                                                           .inter_host_bandwidth = 47}}}};
  const auto* const preset = std::ranges::find(presets, lower_case(name), &TopologyPreset::name);
  if (preset != presets.end()) return *preset;
  throw InputError(path + " cannot be " + excerpt(name),
                   R"(Use "a100" (80 GB), "a100-40gb" or "h100".)", location);
}

void topology_keys(Section& keys, Topology& config) {
  // A preset only changes the defaults of the other keys, so it is written back as their values.
  std::string name;
  keys.field("preset", name, "");
  const TopologyPreset preset =
      name.empty() ? TopologyPreset{}
                   : topology_preset(name, keys.path_of("preset"), keys.peek("preset")->location());
  const Topology& base = preset.bandwidths;
  gib_key(keys, "hbm_gib", config.hbm_bytes,
          name.empty() ? std::nullopt : std::optional(preset.hbm_gib));
  gib_key(keys, "ddr_gib", config.ddr_bytes);
  keys.field("reserved_fraction", config.reserved_fraction, base.reserved_fraction, kFraction);
  keys.field("hbm_bandwidth", config.hbm_bandwidth, base.hbm_bandwidth);
  keys.field("ddr_bandwidth", config.ddr_bandwidth, base.ddr_bandwidth);
  keys.field("hbm_to_ddr_bandwidth", config.hbm_to_ddr_bandwidth, base.hbm_to_ddr_bandwidth);
  keys.field("intra_host_bandwidth", config.intra_host_bandwidth, base.intra_host_bandwidth);
  keys.field("inter_host_bandwidth", config.inter_host_bandwidth, base.inter_host_bandwidth);
  keys.derived_field("batch_size", config.batch_size, base.batch_size, kAtLeastOne);
}

void tuning_keys(Section& keys, Tuning& values) {
  const Tuning base;
  constexpr double kMost = 0x1p40;
  keys.field("threads", values.threads, base.threads, {0, 1024});
  keys.field("least_cost_per_thread", values.least_cost_per_thread, base.least_cost_per_thread,
             kAtLeastOne);
  keys.field("insertion_sort_ids", values.insertion_sort_ids, base.insertion_sort_ids);
  keys.field("radix_digit_bits", values.radix_digit_bits, base.radix_digit_bits, {1, 16});
  keys.field("near_table_bytes", values.near_table_bytes, base.near_table_bytes);
  keys.field("cached_output_bytes", values.cached_output_bytes, base.cached_output_bytes);
  keys.field("repeated_rows", values.repeated_rows, base.repeated_rows, {0, kMost});
  keys.field("dense_exchange_ranks", values.dense_exchange_ranks, base.dense_exchange_ranks,
             kAtLeastOne);
  keys.field("mch_sample_size", values.mch_sample_size, base.mch_sample_size, {1, 65536});
  keys.field("mch_watched_residents", values.mch_watched_residents, base.mch_watched_residents);
  keys.field("mch_cutoff_margin", values.mch_cutoff_margin, base.mch_cutoff_margin, {0, kMost});
  keys.field("mch_longest_watch", values.mch_longest_watch, base.mch_longest_watch, {0, kMost});
  keys.field("mch_cached_ages", values.mch_cached_ages, base.mch_cached_ages, {0, 0x1p24});
  keys.field("mch_insertion_sort_ids", values.mch_insertion_sort_ids, base.mch_insertion_sort_ids,
             kAtLeastOne);
  keys.field("mch_matched_ids", values.mch_matched_ids, base.mch_matched_ids, {1, 128});
  keys.field("gpu_chunk_bits", values.gpu_chunk_bits, base.gpu_chunk_bits, {0, 30});
  keys.field("gpu_sorted_rows", values.gpu_sorted_rows, base.gpu_sorted_rows, {0, 0x1p63});
  keys.field("gpu_part_floats", values.gpu_part_floats, base.gpu_part_floats, {0, kMost});
  keys.field("gpu_pinned_bytes", values.gpu_pinned_bytes, base.gpu_pinned_bytes);
}

void collection_keys(Section& keys, CollectionRunConfig& config) {
  keys.field("frozen_tables", config.frozen_tables, {});
}

void fault_keys(Section& keys, Faults& faults) {
  const Faults base;
  keys.field("slow_rank", faults.slow_rank, base.slow_rank);
  keys.field("dead_rank", faults.dead_rank, base.dead_rank);
  keys.only_when(faults.dead_rank >= 0, "dead_rank is given", [&] {
    keys.field("dies_at_operation", faults.dies_at_operation, base.dies_at_operation);
  });
}

void cluster_keys(Section& top, Scenario& scenario) {
  EmbeddingsConfig& config = scenario.embeddings;
  top.child("qcomms", [&](Section& keys) { qcomms_keys(keys, config.qcomms); });
  top.child("replication", [&](Section& keys) { replication_keys(keys, config.replication); });
  top.child("topology", [&](Section& keys) { topology_keys(keys, config.topology); });
  top.child("faults", [&](Section& keys) { fault_keys(keys, scenario.faults); });
  top.child("tuning", [&](Section& keys) { tuning_keys(keys, scenario.tuning); });
  top.optional_child("collection", scenario.collection, collection_keys);
}

DeviceId decode_device(const Node& list, const std::string& path, std::string_view text) {
  const std::size_t colon = text.find(':');
  const auto kind = parse_name<DeviceKind>(text.substr(0, colon));
  DeviceId device{kind.value_or(DeviceKind::Host), 0};
  bool is_legal = device.kind != DeviceKind::Host;
  if (colon != std::string_view::npos) {
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + colon + 1, end, device.index);
    is_legal = is_legal && parsed.ec == std::errc() && parsed.ptr == end && device.index >= 0;
  }
  if (is_legal) return device;
  refuse_value(list, path, "a list of devices", R"(Write each as "cpu", "cpu:1" or "cuda:0".)");
}

void device_map_key(Section& keys, std::vector<DeviceId>& devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const DeviceId device : devices) names.push_back(to_string(device));
  keys.field("device_map", names, {});
  if (!keys.reading()) return;
  for (const std::string& name : names) {
    devices.push_back(decode_device(*keys.peek("device_map"), keys.path_of("device_map"), name));
  }
}

void pool_keys(Section& top, Scenario& scenario) {
  top.list("pools", scenario.pools, [&](Section& keys, std::size_t index) {
    PoolConfig& pool = scenario.pools[index];
    keys.required("name", pool.name);
    keys.required("pool_size", pool.pool_size, kAtLeastOne);
    keys.field("dim", pool.dim, 0);
    keys.list("feature_max_lengths", pool.feature_max_lengths, [&](Section& own, std::size_t i) {
      own.required("name", pool.feature_max_lengths[i].name);
      own.required("max_length", pool.feature_max_lengths[i].max_length);
    });
    keys.alias("is_weighted", "weighted");
    keys.field("weighted", pool.weighted, false);
    keys.field("sharding_type", pool.sharding_type, PoolSharding::RowWise);
    device_map_key(keys, pool.device_map);
  });
}

void model_keys(Section& top, Scenario& scenario) {
  top.optional_child("model", scenario.model, [](Section& keys, DlrmConfig& model) {
    constexpr Bounds kWidth{1, 1 << 16};
    const DlrmConfig base;
    keys.field("type", model.type, base.type);
    keys.field("dense_arch_layer_sizes", model.dense_arch_layer_sizes, base.dense_arch_layer_sizes,
               kWidth);
    keys.field("over_arch_layer_sizes", model.over_arch_layer_sizes, base.over_arch_layer_sizes,
               kWidth);
    keys.only_when(model.type == DlrmType::DlrmV2, R"(type is "dlrm_v2")", [&] {
      keys.field("dcn_num_layers", model.dcn_num_layers, base.dcn_num_layers, {1, 64});
      keys.field("dcn_low_rank_dim", model.dcn_low_rank_dim, base.dcn_low_rank_dim, kWidth);
    });
    keys.field("optimizer", model.optimizer, base.optimizer);
    keys.alias("lr", "learning_rate");
    keys.field("learning_rate", model.learning_rate, base.learning_rate);
    keys.field("holdout", model.holdout, base.holdout, kFraction);
    keys.field("shuffle_buffer", model.shuffle_buffer, base.shuffle_buffer, kAtLeastOne);
  });
}

void format_key(Section& top) {
  std::int64_t format = kScenarioFormat;
  if (!top.reading()) return top.put("format", encode(format));
  top.field("format", format, kScenarioFormat, kAtLeastOne);
  if (const Node* node = top.peek("format"))
    io::refuse_newer_format(format, kScenarioFormat, node->location());
}

void workload_keys(Section& top, Scenario& scenario, const Scenario& base) {
  if (!top.reading() && !scenario.batches.empty()) return;
  top.field("steps", scenario.steps, base.steps, {.max = 1e12});
  if (!top.reading() && scenario.batch_sizes.size() == 1) {
    return top.field("batch_size", scenario.batch_sizes.front(), base.batch_sizes.front());
  }
  top.field("batch_size", scenario.batch_sizes, base.batch_sizes, {.max = 1 << 24});
}

/// A table of sentences, under keys of the writer's choosing.
void notes_key(Section& top, std::string_view key, std::map<std::string, std::string>& notes) {
  const Node* given = top.peek(key);
  top.child(key, [&](Section& keys) {
    if (given != nullptr) {
      for (const Node& node : given->children) notes.try_emplace(node.key);
    }
    for (auto& [subject, reason] : notes) keys.required(subject, reason);
  });
}

void scenario_keys(Section& top, Scenario& scenario) {
  const Scenario base;
  format_key(top);
  top.field("world_size", scenario.world_size, base.world_size, {1, kMaxWorldSize});
  top.field("local_world_size", scenario.local_world_size, base.local_world_size);
  workload_keys(top, scenario, base);
  top.field("eval_steps", scenario.eval_steps, {});
  top.field("seed", scenario.seed, base.seed);
  top.field("arithmetic", scenario.arithmetic, base.arithmetic);
  top.field("pipeline", scenario.pipeline, base.pipeline);
  top.only_when(scenario.pipeline == PipelineType::SemiSync, R"(pipeline is "semi_sync")",
                [&] { top.field("start_batch", scenario.start_batch, base.start_batch); });
  top.derived_field("flat_shard_limit_bytes", scenario.embeddings.flat_shard_limit_bytes,
                    base.embeddings.flat_shard_limit_bytes);
  cluster_keys(top, scenario);
  model_keys(top, scenario);
  table_keys(top, scenario);
  pool_keys(top, scenario);
  checkpoint_keys(top, scenario);
  batch_keys(top, scenario);
  notes_key(top, "assumed", scenario.assumed);
  notes_key(top, "dropped", scenario.dropped);
}

void require_known_frozen_tables(const Scenario& scenario) {
  if (!scenario.collection) return;
  std::vector<std::string> names;
  names.reserve(scenario.embeddings.tables.size());
  for (const TableConfig& table : scenario.embeddings.tables) names.push_back(table.name);
  for (const std::string& name : scenario.collection->frozen_tables) {
    if (std::ranges::count(names, name) > 0) continue;
    throw InputError(fmt::format("there is no table {:?}", name), suggest_name(name, names),
                     location_of(scenario, "collection.frozen_tables"));
  }
}

/// No TOML document starts with a brace or a slash.
Node read_document(std::string_view text, const std::string& source) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_json =
      first != std::string_view::npos && (text[first] == '{' || text[first] == '/');
  return is_json ? read_json(text, source) : read_toml(text, source);
}

}  // namespace

Scenario load_scenario(const std::string& path, const std::vector<std::string>& overrides) {
  LineReader lines(path);
  std::string text;
  for (std::string line; lines.next(line);) {
    text.append(line).push_back('\n');
    if (text.size() > kMaxScenarioBytes) {
      throw InputError("a scenario is at most 16 MiB",
                       "Keep samples in a data file; see data.path.", lines.location());
    }
  }
  return parse_scenario(text, path, overrides);
}

Scenario parse_scenario(std::string_view text, const std::string& path,
                        const std::vector<std::string>& overrides) {
  Node document = read_document(text, escape_controls(path));
  for (const std::string& assignment : overrides) apply_override(document, assignment);
  Scenario scenario{.path = path};
  Section::read(document, scenario.locations, [&](Section& top) { scenario_keys(top, scenario); });
  scenario.steps = step_count_of(scenario);
  require_known_frozen_tables(scenario);
  return scenario;
}

std::string to_toml(const Scenario& scenario) {
  Scenario copy = scenario;
  return write_toml(
      Section::write(copy.locations, [&](Section& top) { scenario_keys(top, copy); }));
}

}  // namespace shardsim::sim
