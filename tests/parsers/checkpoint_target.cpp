// The input is a choice of model, a choice of the world to load it on, a manifest, and then two
// parts for each file that the manifest lists: its JSON header and its elements. Sizes and
// checksums are made to fit, or no change would get past them. A manifest that lists no files stays
// as it is.
#include <fmt/core.h>

#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "shardsim/checkpoint/reshard.h"
#include "shardsim/checkpoint/shard_loader.h"
#include "shardsim/core/hash.h"
#include "shardsim/os/format_error.h"
#include "shardsim/os/json_field.h"
#include "shardsim/plan/planner.h"
#include "shardsim/plan/routing.h"
#include "shardsim/scenario/format/format.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {
namespace {

constexpr std::array kSavedScenarios = {
    R"(optimizer.type = "rowwise_adagrad"
       tables = [{name = "a", num_embeddings = 12, embedding_dim = 1, sharding_type = "row_wise", managed_collision = {mch_size = 2, eviction_policy = "distance_lfu"}}])",
    R"(tables = [{name = "a", num_embeddings = 12, embedding_dim = 1, pooling = "none", sharding_type = "row_wise", managed_collision = {kind = "mpzch"}},
                 {name = "b", num_embeddings = 4, embedding_dim = 1, sharding_type = "table_wise", managed_collision = {kind = "hash"}}])",
    R"(optimizer.type = "partial_rowwise_adam"
       tables = [{name = "a", num_embeddings = 5000000000, embedding_dim = 2, data_type = "fp16", sharding_type = "column_wise", column_sizes = [1, 1], feature_processor = {max_length = 4}}])",
    R"(replication = {sharding_group_size = 1, sync_interval = 2}
       tables = [{name = "a", num_embeddings = 5, embedding_dim = 2, sharding_type = "row_wise"}])"};
constexpr std::int32_t kLargestWorld = 3;

struct Model {
  EmbeddingsConfig config;
  ShardingPlan plan;
};

const Model& take_model(std::string_view& input) {
  static const auto models = [] {
    std::vector<Model> planned;
    for (const char* text : kSavedScenarios) {
      for (std::int32_t size = 1; size <= kLargestWorld; ++size) {
        const sim::Scenario scenario = with_world(sim::parse_scenario(text), size);
        const EmbeddingsConfig config = embeddings_of(scenario);
        planned.push_back({config, make_plan(config, world_of(scenario))});
      }
    }
    return planned;
  }();
  const std::size_t scenario = take_choice(input, kSavedScenarios.size());
  return models[scenario * kLargestWorld + take_choice(input, kLargestWorld)];
}

std::string checksum_of(std::string_view bytes) { return fmt::format("{:016x}", hash_text(bytes)); }

/// An empty header leaves the header and its size to the elements' part.
std::string shard_file_of(const std::string& header, const std::string& elements) {
  if (header.empty()) return elements;
  const auto size = std::bit_cast<std::array<char, io::kHeaderSizeBytes>>(count_of(header));
  return std::string(size.begin(), size.end()) + header + elements;
}

/// Writes the shard files and returns the manifest, in which only missing keys are filled in.
std::string sealed(const std::vector<std::string>& parts, FileSystem& files) {
  nlohmann::json manifest;
  try {
    manifest = io::parse_json_object(parts.front());
  } catch (const io::FormatError&) {
    return parts.front();
  }
  if (!manifest["files"].is_object()) return parts.front();
  std::size_t next = 1;
  for (const auto& file : manifest["files"].items()) {
    if (next + 1 >= parts.size() || !file.value().is_object() || !io::generation_of(file.key())) {
      break;
    }
    const std::string bytes = shard_file_of(parts[next], parts[next + 1]);
    next += 2;
    files.create("in/" + file.key())->write(bytes);
    file.value().emplace("size", bytes.size());
    file.value().emplace("checksums", bytes.empty() ? "" : checksum_of(bytes));
  }
  manifest.emplace("checksum", checksum_of(manifest.dump()));
  return manifest.dump();
}

/// Loaded counters must bear further steps.
void resume_remapper(const Model& model, io::ShardAddress address, RemapperState state) {
  const TableConfig& table = model.config.tables[address.table];
  const TablePlan& plan = model.plan.tables[address.table];
  const Shard& shard = plan.shards[address.shard];
  std::vector<std::int64_t> ids = {0, 1, 2, 3, 4, 5, 6, 7};
  for (Resident& resident : state.residents) {
    resident.row -= shard.rows.begin;
    ids.push_back(resident.id);
  }
  const Router router(table, plan);
  std::erase_if(ids, [&](std::int64_t id) { return router.row_shard_of(id) != address.shard; });
  const auto remapper = make_remapper(model.config.seed, table, plan, shard);
  remapper->import_state(state);
  std::vector<std::int64_t> rows(ids.size());
  for (std::int64_t step = 0; step < 2; ++step) {
    const RemapRun run{.ids = ids, .rows = rows};
    static_cast<void>(remapper->remap({.step = step, .clock = step}, {&run, 1}));
    for (const std::int64_t row : rows) {
      require(row == kNoRow || Range{0, shard.rows.size()}.contains(row), "rows are the shard's");
    }
  }
}

/// Loads each shard as its rank would, short of the device.
void load_shards(FileSystem& files, const std::string& directory, const Model& model) {
  io::CheckpointReader reader(files, directory);
  reader.require_model(model.config, model.plan);
  const CheckpointCodec codec;
  for (std::int32_t table = 0; table < count_of(model.plan.tables); ++table) {
    for (std::int32_t shard = 0; shard < count_of(model.plan.tables[table].shards); ++shard) {
      const io::ShardLoader loader(reader, codec, model.config, model.plan, {table, shard});
      if (!model.config.tables[table].managed_collision) continue;
      resume_remapper(model, {table, shard}, loader.counters().collision);
    }
  }
}

}  // namespace

bool run_checkpoint(std::string_view input) {
  const Model& model = take_model(input);
  sim::MemoryFileSystem files;
  files.create(std::string("in/") + io::kManifestName)->write(sealed(parts_of(input), files));
  const auto reshard = [&](const std::string& from, const std::string& to) {
    return reshard_checkpoint(files, from, model.config, model.plan, {.destination = to});
  };
  const std::vector<std::string> sources = {"\"in/", "\"in\""};
  if (!accepts(sources, [&] { load_shards(files, "in", model); })) return false;
  ReshardResult once;
  if (!accepts(sources, [&] { once = reshard("in", "once"); })) return false;

  load_shards(files, "once", model);
  const ReshardResult twice = reshard("once", "twice");
  require(twice.files == once.files && twice.position == once.position,
          "resharding to the same plan keeps the files and the position");
  for (const std::string& name : once.files) {
    require(files.contents("twice/" + name) == files.contents("once/" + name),
            "resharding to the same plan changes no byte");
  }
  return true;
}

}  // namespace shardsim::test::parsers
