// The checkpoints of fixtures/formats stand for those that users have.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <fstream>
#include <set>

#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/embedding/position_weights.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/format/format.h"
#include "tools/train/training_job.h"

namespace shardsim::sim {
namespace {

using ValueLines = std::set<std::string>;

void list_rows(const std::string& table, const Shard& place, const RowValues& values,
               ValueLines& lines) {
  const auto list = [&](const char* field, std::span<const float> all) {
    for (std::size_t i = 0; !all.empty() && i < values.rows.size(); ++i) {
      const std::size_t width = all.size() / values.rows.size();
      lines.insert(fmt::format("{} {} {} {} {:.9g}", table, field,
                               place.rows.begin + values.rows[i], place.columns.begin,
                               fmt::join(all.subspan(i * width, width), " ")));
    }
  };
  list("weight", values.weights);
  list("momentum1", values.momentum1);
  list("exp_avg_sq", values.exp_avg_sq);
}

void list_remapper(const TableConfig& table, const Shard& place, const RemapperState& state,
                   ValueLines& lines) {
  for (const Resident& each : state.residents) {
    lines.insert(fmt::format("{} resident {} {} {} {}", table.name, each.id,
                             place.rows.begin + each.row, each.count, each.time));
  }
  for (const PendingId& each : state.history) {
    lines.insert(fmt::format("{} pending {} {} {}", table.name, each.id, each.count, each.time));
  }
  if (table.managed_collision->kind != CollisionKind::Mch) return;
  lines.insert(fmt::format("{} clock {} {} {}", table.name, place.rows.begin, state.step_count,
                           state.history_capacity));
}

void list_unsharded(const TrainingState& state, const ShardedEmbeddings& embeddings, Stream& stream,
                    ValueLines& lines) {
  const DataPosition& at = state.position;
  lines.insert(fmt::format("position {} {} {}", at.sample, at.step, at.epoch));
  lines.insert(fmt::format("updates {}", embeddings.update_count()));
  for (const auto& [name, tensor] : state.tensors) {
    lines.insert(fmt::format("tensor {} {:.9g}", name, fmt::join(tensor.values, " ")));
  }
  const std::vector<float> weights = download(stream, embeddings.position_weights().values());
  if (!weights.empty())
    lines.insert(fmt::format("position_weights {:.9g}", fmt::join(weights, " ")));
}

ValueLines loaded_values(const EmbeddingsConfig& config, const std::string& directory) {
  ValueLines lines;
  const RuntimeReport report = simulate({.world = {2, 2}}, [&](RankContext& rank) {
    const auto stream = rank.device().create_stream("main");
    ShardedEmbeddings embeddings(config, rank.communicator(), *stream);
    const LoadedCheckpoint loaded =
        load_checkpoint(*stream, rank.communicator(), local_file_system(), directory, embeddings);
    list_unsharded(loaded.state, embeddings, *stream, lines);
    stream->synchronize();
    for (const auto& shard : embeddings.held_shards()) {
      const TableConfig& table = config.tables[shard->table()];
      const Shard& place = embeddings.plan().tables[shard->table()].shards[shard->shard()];
      list_rows(table.name, place, shard->read(shard->held_rows()), lines);
      if (shard->remapper()) list_remapper(table, place, shard->remapper()->export_state(), lines);
    }
  });
  EXPECT_FALSE(report.failure) << report.failure->message;
  return lines;
}

ValueLines listed_values(const std::string& path) {
  ValueLines lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.insert(line);
  return lines;
}

TEST(KeptCheckpoint, of_a_run_loads_every_value) {
  const Scenario scenario = load_scenario("fixtures/formats/1/scenario.toml");
  EXPECT_THAT(loaded_values(embeddings_of(scenario), "fixtures/formats/1/checkpoint"),
              testing::ContainerEq(listed_values("fixtures/formats/1/checkpoint.txt")));
}

TEST(KeptCheckpoint, of_training_loads_every_value) {
  const TrainingJob job = make_training_job(load_scenario("fixtures/formats/1/training.toml"));
  EXPECT_THAT(loaded_values(job.embeddings, "fixtures/formats/1/training-checkpoint"),
              testing::ContainerEq(listed_values("fixtures/formats/1/training-checkpoint.txt")));
}

}  // namespace
}  // namespace shardsim::sim
