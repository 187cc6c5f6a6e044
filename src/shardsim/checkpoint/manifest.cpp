#include "shardsim/checkpoint/manifest.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>

#include "shardsim/core/hash.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/names.h"
#include "shardsim/os/format_error.h"
#include "shardsim/os/json_field.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::io {
namespace {

using nlohmann::json;

constexpr std::int64_t kManifestFormat = 1;
constexpr const char* kManifestKind = "shardsim checkpoint";
constexpr std::int64_t kMaxManifestBytes = std::int64_t{1} << 28;
constexpr std::size_t kChecksumDigits = 16;

std::string checksum_text(std::uint64_t checksum) { return fmt::format("{:016x}", checksum); }

Settings identity_of(const TableConfig& table) {
  const auto& collision = table.managed_collision;
  Settings identity{
      {"num_embeddings", std::to_string(table.num_embeddings)},
      {"embedding_dim", std::to_string(table.embedding_dim)},
      {"data_type", std::string(name_of(table.data_type))},
      {"pooling", table.pooling == Pooling::None ? "none" : "sum or mean"},
      {"optimizer", std::string(name_of(table.optimizer.type))},
      {"managed_collision", collision ? std::string(name_of(collision->kind)) : "none"}};
  if (collision && collision->kind == CollisionKind::Mch) {
    identity["mch_size"] = std::to_string(collision->mch_size);
  }
  if (!table.feature_processor) return identity;
  std::string& processor = identity["feature_processor"];
  processor = fmt::format("max_length {} for", table.feature_processor->max_length);
  for (const std::string& feature : features_of(table)) processor += " " + feature;
  return identity;
}

Settings initializer_of(const EmbeddingsConfig& config, const TableConfig& table) {
  Settings initializer{{"seed", std::to_string(config.seed)},
                       {"arithmetic", config.dyadic_weights ? "exact" : "float"}};
  if (config.dyadic_weights) return initializer;
  if (const auto min = table.weight_init_min)
    initializer["weight_init_min"] = fmt::format("{}", *min);
  if (const auto max = table.weight_init_max)
    initializer["weight_init_max"] = fmt::format("{}", *max);
  return initializer;
}

Settings addressing_of(const TableConfig& table, const TablePlan& plan) {
  if (!table.managed_collision) return {};
  const ManagedCollisionConfig& config = *table.managed_collision;
  Settings addressing{{"input_hash_size", std::to_string(config.input_hash_size)}};
  if (config.kind != CollisionKind::Mpzch) return addressing;
  addressing["total_num_buckets"] = std::to_string(plan.bucket_count);
  addressing["max_probe"] = std::to_string(config.max_probe);
  addressing["percent_reserved_slots"] =
      std::to_string(config.opt_in_prob >= 0 ? config.percent_reserved_slots : 0);
  return addressing;
}

Settings parse_settings(const JsonField& object) {
  Settings settings;
  for (const auto& [key, value] : object.members()) settings[key] = value.text();
  return settings;
}

std::vector<std::int64_t> parse_offsets(const JsonField& list) {
  std::vector<std::int64_t> offsets = list.counts();
  require_format(offsets.size() >= 2 && offsets.front() == 0 &&
                     std::ranges::adjacent_find(offsets, std::greater_equal{}) == offsets.end(),
                 "a table's offsets do not ascend from 0");
  return offsets;
}

SavedTable parse_table(const JsonField& object) {
  SavedTable table{object["name"].text(),
                   parse_settings(object["identity"]),
                   parse_settings(object["initializer"]),
                   parse_settings(object["addressing"]),
                   parse_offsets(object["row_offsets"]),
                   parse_offsets(object["column_offsets"]),
                   object["slot_counts"].counts(),
                   object["files"].list_of(&JsonField::text)};
  require_format(count_of(table.slot_counts) == table.row_shard_count() && !table.files.empty() &&
                     count_of(table.files) % (table.row_shard_count() * table.block_count()) == 0,
                 "a table's shards do not match its offsets");
  require_format(table.identity["num_embeddings"] == std::to_string(table.row_offsets.back()) &&
                     table.identity["embedding_dim"] == std::to_string(table.column_offsets.back()),
                 "a table's shards do not cover it");
  return table;
}

SavedFile parse_file(const JsonField& object) {
  SavedFile file{.size = object["size"].count()};
  const std::string digits = object["checksums"].text();
  require_format(digits.size() == kChecksumDigits * divide_rounding_up(file.size, kBlockBytes),
                 "a file's checksums do not match its size");
  for (const char* at = digits.data(); at != digits.data() + digits.size(); at += kChecksumDigits) {
    const char* end = at + kChecksumDigits;
    require_format(std::from_chars(at, end, file.checksums.emplace_back(), 16).ptr == end,
                   "a checksum is not hexadecimal");
  }
  return file;
}

// The format comes first, because a newer one may have another kind of checksum.
void require_intact(json& object) {
  require_format(object.contains("kind") && object["kind"] == kManifestKind,
                 "it is not the manifest of a shardsim checkpoint");
  if (const std::int64_t format = JsonField(object)["format"].count(); format > kManifestFormat) {
    throw CheckpointError(fmt::format("has format {}, which is newer than this shardsim's {}",
                                      format, kManifestFormat),
                          "Use a newer shardsim.");
  }
  require_format(object["format"] == kManifestFormat, "its format is unknown");
  const std::string checksum = JsonField(object)["checksum"].text();
  object.erase("checksum");
  require_format(checksum == checksum_text(hash_text(object.dump())),
                 "it does not match its checksum");
}

}  // namespace

SavedTable describe_table(const EmbeddingsConfig& config, const TableConfig& table,
                          const TablePlan& plan) {
  SavedTable saved{table.name,
                   identity_of(table),
                   initializer_of(config, table),
                   addressing_of(table, plan),
                   {0},
                   {0}};
  for (std::int32_t row_shard = 0; row_shard < plan.row_shard_count; ++row_shard) {
    const Shard& shard = plan.shards[row_shard];
    if (shard.rows.size() == 0) continue;
    saved.row_offsets.push_back(shard.rows.end);
    saved.slot_counts.push_back(shard.zch_slots.size());
  }
  for (std::int64_t block = 0; block < plan.column_block_count(); ++block) {
    saved.column_offsets.push_back(plan.shards[block * plan.row_shard_count].columns.end);
  }
  return saved;
}

std::string differences_of(const Settings& saved, const Settings& wanted) {
  const auto value_in = [](const Settings& settings, const std::string& key) {
    return settings.contains(key) ? fmt::format("{:?}", settings.at(key)) : "unset";
  };
  Settings all = wanted;
  all.insert(saved.begin(), saved.end());
  std::string text;
  for (const auto& setting : all) {
    const std::string before = value_in(saved, setting.first);
    const std::string now = value_in(wanted, setting.first);
    if (before == now) continue;
    const std::string key = fmt::format("{:?}", setting.first);
    text += fmt::format("{}{} is {} in the checkpoint, but {} here", text.empty() ? "" : "; ",
                        key.substr(1, key.size() - 2), before, now);
  }
  return text;
}

std::string shard_file_name(std::int64_t generation, Rank rank, std::int64_t part) {
  return fmt::format("shardsim-save{}-rank{}-part{}.safetensors", generation, rank, part);
}

std::string draft_manifest_name(std::int64_t generation) {
  return fmt::format("shardsim-save{}.draft", generation);
}

std::optional<std::int64_t> generation_of(const std::string& name) {
  std::array<std::int32_t, 3> numbers{};
  std::size_t at = 0;
  for (std::int32_t& number : numbers) {
    at = name.find_first_of("0123456789", at);
    if (at == std::string::npos) break;
    at = std::from_chars(name.data() + at, name.data() + name.size(), number).ptr - name.data();
  }
  const bool ours = name == shard_file_name(numbers[0], numbers[1], numbers[2]) ||
                    name == draft_manifest_name(numbers[0]);
  return ours ? std::optional<std::int64_t>(numbers[0]) : std::nullopt;
}

std::string encode_manifest(const Manifest& manifest) {
  const DataPosition& position = manifest.position;
  json object{{"kind", kManifestKind},
              {"format", kManifestFormat},
              {"world_size", manifest.world_size},
              {"position",
               {{"sample", position.sample}, {"step", position.step}, {"epoch", position.epoch}}},
              {"tensors", manifest.tensors},
              {"tables", json::array()},
              {"files", json::object()}};
  for (const SavedTable& table : manifest.tables) {
    object["tables"].push_back({{"name", table.name},
                                {"identity", table.identity},
                                {"initializer", table.initializer},
                                {"addressing", table.addressing},
                                {"row_offsets", table.row_offsets},
                                {"column_offsets", table.column_offsets},
                                {"slot_counts", table.slot_counts},
                                {"files", table.files}});
  }
  for (const auto& [name, file] : manifest.files) {
    std::string digits;
    for (const std::uint64_t checksum : file.checksums) digits += checksum_text(checksum);
    object["files"][name] = {{"size", file.size}, {"checksums", digits}};
  }
  object["checksum"] = checksum_text(hash_text(object.dump()));
  return object.dump(1) + "\n";
}

Manifest parse_manifest(std::string_view text) {
  require_format(count_of(text) <= kMaxManifestBytes, "it is too large for a manifest");
  json document = parse_json_object(text);
  require_intact(document);
  const JsonField object(document);
  const JsonField position = object["position"];
  require_format(position.is_given(), "\"position\" is missing or of the wrong type");
  Manifest manifest{
      object["world_size"].count(),
      {position["sample"].count(), position["step"].count(), position["epoch"].count()},
      object["tables"].list_of(parse_table),
      object["tensors"].list_of(&JsonField::text)};
  for (const auto& [name, file] : object["files"].members()) {
    require_format(generation_of(name).has_value(), "it names a file that is not a shard");
    manifest.files[name] = parse_file(file);
  }
  for (const SavedTable& table : manifest.tables) {
    for (const std::string& file : table.files) {
      require_format(manifest.files.contains(file), "a table is in a file that it does not list");
    }
  }
  return manifest;
}

Manifest read_manifest(FileSystem& files, const std::string& directory) {
  const std::string path = directory + "/" + kManifestName;
  const std::unique_ptr<FileReader> file = directory.empty() ? nullptr : files.open(path);
  if (!file) {
    throw CheckpointError(
        fmt::format("there is no checkpoint in {:?}: it has no {}", directory, kManifestName),
        "Give a directory that a save has finished writing.");
  }
  try {
    const std::int64_t size = file->size();
    require_format(size <= kMaxManifestBytes, "it is too large for a manifest");
    std::string text(size, '\0');
    require_format(file->read(0, text), "it is cut short");
    Manifest manifest = parse_manifest(text);
    require_format(!manifest.files.empty(), "it lists no files");
    return manifest;
  } catch (const FormatError& error) {
    throw damaged_file(path, error.what());
  } catch (const CheckpointError& error) {
    throw CheckpointError(fmt::format("{:?} {}", path, error.cause()), error.remedy());
  }
}

CheckpointError damaged_file(const std::string& path, const std::string& cause) {
  return {fmt::format("cannot use the checkpoint file {:?}: {}", path, cause),
          "Restore that file from a copy, or use another directory."};
}

}  // namespace shardsim::io
