#include "shardsim/core/initial_weights.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/text.h"
#include "shardsim/os/json_values.h"
#include "shardsim/scenario/format/keys.h"
#include "shardsim/verify/targets/messages.h"

// A float becomes a double on its way into the document, and a double is written exactly.
namespace shardsim::sim::targets {
namespace {

Json json_of(const Node& node) {
  if (node.kind == Node::Kind::Boolean) return node.integer != 0;
  if (node.kind == Node::Kind::Integer) return node.integer;
  if (node.kind == Node::Kind::Unsigned) return static_cast<std::uint64_t>(node.integer);
  if (node.kind == Node::Kind::Real) return node.real;
  if (node.kind == Node::Kind::List) return array_of(node.children, json_of);
  if (node.kind != Node::Kind::Table) return node.text;
  Json table = Json::object();
  for (const Node& child : node.children) table[child.key] = json_of(child);
  return table;
}

template <typename Config, typename KeysOf, typename... More>
Json describe_keys(Config config, KeysOf keys_of, const More&... more) {
  return json_of(Section::write_in_full([&](Section& keys) { keys_of(keys, config, more...); }));
}

Json describe_table(TableConfig table, const TablePlan& plan, oracle::Differences differences) {
  differences.apply_to(table);
  Json shards = Json::array();
  Json ranks = Json::array();
  for (const Shard& shard : plan.shards) {
    ranks.push_back(shard.rank);
    shards.push_back({{"rank", shard.rank},
                      {"offsets", {shard.rows.begin, shard.columns.begin}},
                      {"sizes", {shard.rows.size(), shard.columns.size()}}});
    if (table.managed_collision) shards.back()["zch_size"] = shard.zch_slots.size();
  }
  const auto& collision = table.managed_collision;
  if (plan.bucket_count > 0) table.managed_collision->total_num_buckets = plan.bucket_count;
  const auto& processor = table.feature_processor;
  table.feature_names = features_of(table);
  // A target is sent the initial weights themselves.
  table.weight_init_min = table.weight_init_max = std::nullopt;
  Json described = describe_keys(table, shape_keys);
  described["optimizer"] = describe_keys(table.optimizer, optimizer_keys, OptimizerConfig());
  described["managed_collision"] = collision ? describe_keys(*collision, collision_keys) : Json();
  described["feature_processor"] =
      processor ? describe_keys(*processor, feature_processor_keys) : Json();
  described["sharding_type"] = name_of(plan.sharding_type);
  described["compute_kernel"] = name_of(table.compute_kernel);
  described["ranks"] = std::move(ranks);
  described["shards"] = std::move(shards);
  return described;
}

Json describe_load(const EmbeddingsConfig& config, const std::vector<RowList>& load) {
  Json tables = Json::object();
  for (std::size_t index = 0; index < load.size(); ++index) {
    if (load[index].empty()) continue;
    const TableConfig& table = config.tables[index];
    const InitialWeights initial(config, table);
    std::vector<float> values(table.embedding_dim);
    Json weights = Json::array();
    for (const std::int64_t row : load[index]) {
      initial.fill(row, 0, values);
      weights.push_back(values);
    }
    Json& entry = tables[table.name];
    entry["weights"] = std::move(weights);
    entry["rows"] = load[index];
  }
  return tables;
}

template <typename Number>
std::vector<Number> part_of(const std::vector<Number>& all, std::int64_t first,
                            std::int64_t count) {
  return {all.begin() + first, all.begin() + first + count};
}

Json describe_features(const EmbeddingsConfig& config, const JaggedBatch& batch) {
  Json features = Json::array();
  std::int64_t bag = 0;
  std::int64_t first_id = 0;
  for (std::size_t key = 0; key < batch.keys.size(); ++key) {
    const auto modulus =
        static_cast<std::uint64_t>(common_modulus(config, batch.keys[key]).value_or(0));
    Json ids = Json::array();
    Json weights = batch.weights.empty() ? Json() : Json::array();
    for (const std::int64_t end = bag + batch.stride_per_key[key]; bag < end; ++bag) {
      std::vector<std::int64_t> own = part_of(batch.values, first_id, batch.lengths[bag]);
      for (std::int64_t& id : own) {
        if (modulus > 0) id = static_cast<std::int64_t>(static_cast<std::uint64_t>(id) % modulus);
      }
      ids.push_back(own);
      if (!weights.is_null()) weights.push_back(part_of(batch.weights, first_id, count_of(own)));
      first_id += count_of(own);
    }
    const bool varies = key < batch.inverse_indices.size() && !batch.inverse_indices[key].empty();
    features.push_back({{"name", batch.keys[key]},
                        {"ids", std::move(ids)},
                        {"weights", std::move(weights)},
                        {"inverse_indices", varies ? Json(batch.inverse_indices[key]) : Json()}});
  }
  return features;
}

Json describe_gradients(const std::vector<Vectors>& gradients) {
  Json lookups = Json::array();
  for (const Vectors& gradient : gradients) {
    Json vectors = Json::array();
    for (std::int64_t index = 0; index < gradient.count; ++index) {
      vectors.push_back(part_of(gradient.values, index * gradient.width, gradient.width));
    }
    lookups.push_back(std::move(vectors));
  }
  return lookups;
}

}  // namespace

std::string hello_request(const std::string& factory) {
  return json_line(
      {{"type", "hello"}, {"protocol", kProtocolVersion}, {"factory", text_or_null(factory)}});
}

std::string case_request(const PlannedCase& planned, const std::vector<std::string_view>& needs,
                         oracle::Differences differences, const std::vector<RowList>& load) {
  const EmbeddingsConfig& config = planned.config;
  Json tables = Json::array();
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    tables.push_back(describe_table(config.tables[index], planned.plan.tables[index], differences));
    tables.back()["collection"] =
        text_or_null(collection_of(planned.scenario, config.tables[index].name));
  }
  Json lookups = Json::array();
  for (const Lookup& lookup : lookups_of(config.tables)) {
    lookups.push_back({{"table", config.tables[lookup.table].name},
                       {"feature", lookup.feature},
                       {"output_name", lookup.output_name}});
  }
  return json_line({{"type", "case"},
                    {"world_size", planned.plan.world.size},
                    {"local_world_size", planned.plan.world.local_size},
                    {"seed", config.seed},
                    {"needs", needs},
                    {"arithmetic", name_of(planned.scenario.arithmetic)},
                    {"qcomms", describe_keys(config.qcomms, qcomms_keys)},
                    {"tables", std::move(tables)},
                    {"lookups", std::move(lookups)},
                    {"load", describe_load(config, load)}});
}

std::string step_request(const PlannedCase& planned, const StepInputs& step,
                         const RowTraffic& rows) {
  Json watch = Json::object();
  for (std::size_t table = 0; table < rows.watch.size(); ++table) {
    watch[planned.config.tables[table].name] = rows.watch[table];
  }
  Json ranks = Json::array();
  for (const RankInputs& batch : step.ranks) {
    ranks.push_back(
        {{"batch_size", batch.features.stride},
         {"features", describe_features(planned.config, batch.features)},
         {"gradients", step.info.training ? describe_gradients(batch.gradients) : Json()}});
  }
  return json_line({{"type", "step"},
                    {"step", step.info.step},
                    {"training", step.info.training},
                    {"load", describe_load(planned.config, rows.load)},
                    {"watch", std::move(watch)},
                    {"ranks", std::move(ranks)}});
}

std::string script_request(const std::vector<std::string>& requests, const Finding& finding) {
  Json described = {{"check", finding.check},
                    {"message", finding.message},
                    {"step", finding.step < 0 ? Json() : Json(finding.step)},
                    {"ranks", finding.ranks},
                    {"table", text_or_null(finding.table)},
                    {"feature", text_or_null(finding.feature)}};
  if (const auto& element = finding.element) {
    described["element"] = {{"tensor", element->tensor}, {"rank", element->rank},
                            {"row", element->row},       {"column", element->column},
                            {"low", element->low},       {"high", element->high}};
  }
  return R"({"type":"script","case":)" + requests.front() + R"(,"steps":[)" +
         joined(std::span(requests).subspan(1), ",") + R"(],"finding":)" + json_line(described) +
         "}";
}

}  // namespace shardsim::sim::targets
