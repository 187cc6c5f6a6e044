#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "shardsim/checks/layouts.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/text.h"
#include "shardsim/os/json_field.h"
#include "shardsim/verify/targets/messages.h"

// What cannot be read is a ProtocolError. What can be read but is wrong is left for the checks.
namespace shardsim::sim::targets {
namespace {

using io::JsonField;

/// Beyond any real size, and small enough that the checks can add and stack such numbers.
constexpr std::int64_t kGreatestExtent = std::int64_t{1} << 61U;

[[noreturn]] void refuse_answer(std::string_view request, const std::string& problem) {
  throw ProtocolError(fmt::format("in the target's answer to \"{}\", {}", request, problem));
}

/// `wanted` and `refusal` are the types that an answer to `request` may have, besides "error".
template <typename Wanted, typename Read>
Answer<Wanted> read_answer(std::string_view line, std::string_view request, std::string_view wanted,
                           std::string_view refusal, const Read& read) {
  const nlohmann::json document = io::parse_python_json(line);
  if (!document.is_object()) {
    throw ProtocolError(fmt::format("the target's answer to \"{}\" is no JSON object: {}", request,
                                    excerpt(line.substr(0, line.find_last_not_of("\r\n") + 1))));
  }
  const JsonField answer(document, refuse_answer, request);
  const std::array<std::string_view, 3> types = {wanted, refusal, "error"};
  const std::size_t type = answer["type"].choice(types);
  if (type == 0) return read(answer);
  if (type == 1) return Refusal{answer["reason"].text()};
  Finding finding{.message = answer["message"].text(),
                  .kind = answer["kind"].is_given() ? answer["kind"].text() : "error"};
  for (const JsonField& rank : answer["ranks"].items_if_given()) {
    finding.ranks.push_back(static_cast<Rank>(rank.integer(0, kMaxWorldSize)));
  }
  return finding;
}

template <typename Enum>
Enum read_name(const JsonField& field) {
  return static_cast<Enum>(field.choice(names_of<Enum>()));
}

template <typename Enum>
void read_names(const JsonField& list, std::vector<Enum>& values) {
  if (!list.is_given()) return;
  values = list.list_of(read_name<Enum>);
  if (values.empty()) list.refuse("is empty");
}

void read_differences(const JsonField& list, oracle::Differences& differences) {
  for (const JsonField& name : list.items_if_given()) {
    differences.add(static_cast<oracle::Difference>(name.choice(oracle::kDifferenceNames)));
  }
}

Support read_support(const JsonField& field) {
  // A target that allocates whole tables would fill the machine with the fuzzer's largest.
  Support support{.max_table_elements = std::int64_t{1} << 28U};
  for (std::size_t type = 0; type < names_of<ShardingType>().size(); ++type) {
    support.sharding_types.push_back(static_cast<ShardingType>(type));
  }
  read_names(field["sharding_types"], support.sharding_types);
  read_names(field["optimizers"], support.optimizers);
  const std::vector<std::string_view> features = feature_names();
  for (const JsonField& name : field["features"].items_if_given()) {
    support.features.emplace(features[name.choice(features)]);
  }
  const auto read_limit = [&](const char* key, std::int64_t most, std::int64_t& limit) {
    if (field[key].is_given()) limit = field[key].integer(1, most);
  };
  read_limit("max_world_size", INT64_MAX, support.max_world_size);
  read_limit("max_table_elements", INT64_MAX, support.max_table_elements);
  read_limit("column_multiple", 1024, support.column_multiple);
  return support;
}

Capabilities read_capabilities(const JsonField& list) {
  constexpr std::array<std::string_view, 4> kNames = {"layouts", "state", "remapped", "residents"};
  std::array<bool, kNames.size()> sees{};
  for (const JsonField& name : list.items_if_given()) sees[name.choice(kNames)] = true;
  const Capabilities capabilities{sees[0], sees[1], sees[2], sees[3]};
  if (capabilities.residents && !capabilities.state)
    list.refuse("has residents, which come within state");
  return capabilities;
}

std::int32_t find_table(const std::string& name, const JsonField& place,
                        const PlannedCase& planned) {
  const std::vector<TableConfig>& tables = planned.config.tables;
  const auto found = std::ranges::find(tables, name, &TableConfig::name);
  if (found == tables.end()) place.refuse("names " + excerpt(name) + ", which is no table");
  return static_cast<std::int32_t>(found - tables.begin());
}

std::int32_t read_table(const JsonField& entry, const PlannedCase& planned) {
  return find_table(entry["table"].text(), entry["table"], planned);
}

std::array<std::int64_t, 2> read_pair(const JsonField& field, std::int64_t second) {
  const std::vector<JsonField> items = field.is_list() ? field.items() : std::vector{field};
  if (items.empty() || items.size() > 2) field.refuse("must have one or two numbers");
  std::array<std::int64_t, 2> pair = {0, second};
  for (std::size_t axis = 0; axis < items.size(); ++axis) {
    pair[axis] = items[axis].integer(-kGreatestExtent, kGreatestExtent);
  }
  return pair;
}

Tile read_tile(const JsonField& field, Rank rank) {
  return {rank, read_pair(field["offsets"], 0), read_pair(field["sizes"], 1)};
}

TensorLayout read_tensor(const JsonField& field, const PlannedCase& planned) {
  constexpr std::array<std::string_view, 5> kTensors = {
      checks::kWeightTensor, checks::kSlotTensor, checks::kBucketTensor, "momentum1", "exp_avg_sq"};
  TensorLayout tensor{.table = read_table(field, planned),
                      .name = std::string(kTensors[field["tensor"].choice(kTensors)]),
                      .global_size = read_pair(field["global_size"], 1)};
  if (tensor.name == checks::kWeightTensor) {
    tensor.sharding_type = read_name<ShardingType>(field["sharding_type"]);
  }
  for (const JsonField& shard : field["shards"].items()) {
    const auto owner = static_cast<Rank>(shard["rank"].integer(INT32_MIN, INT32_MAX));
    tensor.shards.push_back(read_tile(shard, owner));
  }
  return tensor;
}

/// By column block and row. Empty shards share an offset, and stand in the plan's order where it
/// has them, or else in that of their ranks.
void sort_shards(TensorLayout& tensor, const PlannedCase& planned) {
  const std::vector<Shard>& plan = planned.plan.tables[tensor.table].shards;
  std::ranges::sort(tensor.shards, {}, [&](const Tile& tile) {
    const auto same = std::ranges::find_if(plan, [&](const Shard& shard) {
      return shard.rank == tile.rank &&
             tile.offsets == std::array{shard.rows.begin, shard.columns.begin};
    });
    return std::tuple(tile.offsets[1], tile.offsets[0], tile.sizes[0] > 0, same, tile.rank);
  });
}

/// A tensor with one value per row has its blocks end to end, so an empty shard at the end of one
/// shares its offset with the next one's first. It takes the order of the weights where it can.
void order_like(const TensorLayout& weight, TensorLayout& tensor) {
  std::vector<Tile>& tiles = tensor.shards;
  for (std::size_t shard = 0; shard < std::min(tiles.size(), weight.shards.size()); ++shard) {
    const auto here = tiles.begin() + static_cast<std::ptrdiff_t>(shard);
    const auto match = std::find_if(here, tiles.end(), [&](const Tile& tile) {
      return tile.offsets != here->offsets || tile.rank == weight.shards[shard].rank;
    });
    if (match != tiles.end() && match->offsets == here->offsets)
      std::rotate(here, match, match + 1);
  }
}

/// Storage that matches no shard of the rank gets a number that none has, which is a finding.
void read_held(const JsonField& list, Rank rank, TensorLayout& tensor) {
  for (const JsonField& field : list.items()) {
    const Tile held = read_tile(field, rank);
    const auto shard = std::ranges::find_if(tensor.shards, [&](const Tile& tile) {
      const auto number = &tile - tensor.shards.data();
      return tile.rank == rank && tile.offsets == held.offsets &&
             std::ranges::count(tensor.held, number, &HeldTile::shard) == 0;
    });
    tensor.held.push_back({static_cast<std::int32_t>(shard - tensor.shards.begin()), held.sizes});
  }
}

LayoutPublished read_layout(const JsonField& list, Rank rank, const PlannedCase& planned) {
  LayoutPublished layout;
  const std::vector<JsonField> fields = list.items();
  for (const JsonField& field : fields) {
    sort_shards(layout.tensors.emplace_back(read_tensor(field, planned)), planned);
  }
  for (std::size_t index = 0; index < fields.size(); ++index) {
    TensorLayout& tensor = layout.tensors[index];
    for (const TensorLayout& other : layout.tensors) {
      if (other.table != tensor.table || other.name != checks::kWeightTensor) continue;
      tensor.sharding_type = other.sharding_type;
      if (&other != &tensor) order_like(other, tensor);
    }
    read_held(fields[index]["held"], rank, tensor);
  }
  return layout;
}

Vectors read_vectors(const JsonField& list, std::int64_t usual_width) {
  Vectors vectors{.width = usual_width};
  for (const JsonField& vector : list.items()) {
    const std::int64_t width = vector.append_floats(vectors.values);
    if (width != usual_width) vectors.width = width;
    ++vectors.count;
  }
  return vectors;
}

Resident read_resident(const JsonField& field) {
  const auto optional = [&](const char* key) {
    return field[key].is_given() ? field[key].integer(kUnobserved + 1) : kUnobserved;
  };
  return {field["id"].integer(), field["row"].integer(), optional("count"), optional("time")};
}

PlacedState read_state(const JsonField& field, Capabilities capabilities,
                       const PlannedCase& planned, const RowTraffic& rows) {
  PlacedState state{read_table(field, planned), read_pair(field["offsets"], 0)};
  RowValues& values = state.values;
  values.rows = field["rows"].integers();
  for (const std::int64_t row : values.rows) {
    if (std::ranges::binary_search(rows.watch[state.table], row)) continue;
    field["rows"].refuse(fmt::format("has row {}, which is not in \"watch\"", row));
  }
  values.weights = read_vectors(field["weights"], 0).values;
  if (field["momentum1"].is_given()) values.momentum1 = read_vectors(field["momentum1"], 0).values;
  if (field["exp_avg_sq"].is_given()) {
    values.exp_avg_sq = read_vectors(field["exp_avg_sq"], 0).values;
  }
  if (capabilities.residents && planned.config.tables[state.table].managed_collision) {
    state.residents = field["residents"].list_of(read_resident);
  }
  return state;
}

RankAnswer read_rank(const JsonField& field, Capabilities capabilities, const PlannedCase& planned,
                     const RowTraffic& rows) {
  const std::vector<Lookup> lookups = lookups_of(planned.config.tables);
  const auto by_lookup = [&](const char* key, bool is_seen) {
    return is_seen && field[key].is_given() ? field[key].items(count_of(lookups), "lookup")
                                            : std::vector<JsonField>();
  };
  const std::vector<JsonField> outputs = field["outputs"].items(count_of(lookups), "lookup");
  const std::vector<JsonField> remapped = by_lookup("remapped", capabilities.remapped);
  const std::vector<JsonField> positions = by_lookup("position_weights", capabilities.state);
  RankAnswer answer;
  answer.remapped.resize(lookups.size());
  answer.position_weights.resize(lookups.size());
  for (std::size_t index = 0; index < lookups.size(); ++index) {
    const TableConfig& table = planned.config.tables[lookups[index].table];
    answer.outputs.push_back(read_vectors(outputs[index], table.embedding_dim));
    if (!remapped.empty() && remapped[index].is_given()) {
      answer.remapped[index] = remapped[index].integers();
    }
    if (!positions.empty() && positions[index].is_given()) {
      positions[index].append_floats(answer.position_weights[index]);
    }
  }
  if (!capabilities.state) return answer;
  for (const JsonField& state : field["state"].items()) {
    answer.state.push_back(read_state(state, capabilities, planned, rows));
  }
  return answer;
}

}  // namespace

Answer<Declaration> read_hello(std::string_view line) {
  return read_answer<Declaration>(
      line, "hello", "hello", "unavailable", [&](const JsonField& answer) {
        if (const std::int64_t version = answer["protocol"].integer();
            version != kProtocolVersion) {
          answer["protocol"].refuse(
              fmt::format("is {}, but this shardsim speaks version {}", version, kProtocolVersion));
        }
        Declaration declaration{
            .name = answer["name"].text(),
            .version = answer["version"].text(),
            .device = answer["device"].is_given() ? answer["device"].text() : "unknown",
            .support = read_support(answer["supports"]),
            .capabilities = read_capabilities(answer["observes"]),
            .writes_scripts = answer["scripts"].is_true()};
        read_differences(answer["differences"], declaration.differences);
        return declaration;
      });
}

Answer<TargetSetup> read_ready(std::string_view line, const Declaration& declaration,
                               const PlannedCase& planned) {
  return read_answer<TargetSetup>(
      line, "case", "ready", "unsupported", [&](const JsonField& answer) {
        TargetSetup setup{.has_own_plan = answer["own_plan"].is_true()};
        setup.differences.assign(planned.config.tables.size(), declaration.differences);
        const JsonField differences = answer["differences"];
        if (differences.is_given()) {
          for (const auto& [name, list] : differences.members()) {
            read_differences(list, setup.differences[find_table(name, differences, planned)]);
          }
        }
        if (!declaration.capabilities.layouts) {
          if (setup.has_own_plan) answer["own_plan"].refuse("needs a target that observes layouts");
          return setup;
        }
        for (const JsonField& layout : answer["layouts"].items(planned.plan.world.size, "rank")) {
          const auto rank = static_cast<Rank>(setup.layouts.size());
          setup.layouts.push_back(read_layout(layout, rank, planned));
        }
        return setup;
      });
}

Answer<std::vector<RankAnswer>> read_observed(std::string_view line, Capabilities capabilities,
                                              const PlannedCase& planned, const RowTraffic& rows) {
  return read_answer<std::vector<RankAnswer>>(
      line, "step", "observed", "unsupported", [&](const JsonField& answer) {
        std::vector<RankAnswer> ranks;
        for (const JsonField& rank : answer["ranks"].items(planned.plan.world.size, "rank")) {
          ranks.push_back(read_rank(rank, capabilities, planned, rows));
        }
        return ranks;
      });
}

Answer<Script> read_script(std::string_view line) {
  return read_answer<Script>(line, "script", "script", "unsupported", [&](const JsonField& answer) {
    const Script script{answer["suffix"].text(), answer["text"].text()};
    // It becomes part of a path.
    const std::string_view suffix = script.suffix;
    const auto is_plain = [](unsigned char character) { return std::isalnum(character) != 0; };
    if (suffix.size() < 2 || suffix.size() > 8 || suffix.front() != '.' ||
        !std::ranges::all_of(suffix.substr(1), is_plain)) {
      answer["suffix"].refuse("must be a dot and up to seven letters or digits");
    }
    return script;
  });
}

}  // namespace shardsim::sim::targets
