#include "shardsim/checkpoint/checkpoint.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <iterator>
#include <memory>
#include <utility>

#include "shardsim/checkpoint/checkpoint_writer.h"
#include "shardsim/checkpoint/shared_outcome.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/device/host_work.h"
#include "shardsim/embedding/position_weights.h"
#include "shardsim/os/file_system.h"
#include "shardsim/os/interruption.h"
#include "shardsim/plan/replication.h"

namespace shardsim {
namespace {

/// All that work on the stream needs of one rank's embeddings, owned.
struct RankShards {
  RankShards(const ShardedEmbeddings& embeddings, Rank world_rank)
      : config(embeddings.config()),
        plan(embeddings.plan()),
        shards(embeddings.held_shards()),
        codec(embeddings.parts().checkpoint_codec),
        rank(world_rank) {
    if (!codec) codec = std::make_shared<CheckpointCodec>();
    const std::vector<Rank> peers =
        replica_group_of(config.replication, plan.world, WorldRank{rank});
    replica = static_cast<std::int32_t>(std::ranges::find(peers, rank) - peers.begin());
    const std::vector<Range>& ranges = embeddings.position_weights().ranges();
    for (std::size_t lookup = 0; lookup < ranges.size(); ++lookup) {
      if (ranges[lookup].size() == 0) continue;
      positions.emplace_back(codec->position_weights_key(embeddings.lookups()[lookup]),
                             ranges[lookup]);
    }
  }

  [[nodiscard]] const Shard& geometry_of(const TableShard& shard) const {
    return plan.tables[shard.table()].shards[shard.shard()];
  }

  EmbeddingsConfig config;
  ShardingPlan plan;
  TableShards shards;
  std::shared_ptr<const CheckpointCodec> codec;
  Rank rank;
  std::int32_t replica = 0;
  std::vector<std::pair<std::string, Range>>
      positions;  ///< Keys and parts of the position weights.
};

std::vector<std::int64_t> shifted(std::span<const std::int64_t> rows, std::int64_t offset) {
  std::vector<std::int64_t> result(rows.begin(), rows.end());
  for (std::int64_t& row : result) row += offset;
  return result;
}

std::vector<float>& field_in(RowValues& values, ShardField field) {
  if (field == ShardField::Weight) return values.weights;
  return field == ShardField::Momentum1 ? values.momentum1 : values.exp_avg_sq;
}

std::vector<std::int64_t> unsynced_rows_of(TableShard& shard) {
  std::vector<std::int64_t> rows = shard.unsynced_rows().take();
  shard.unsynced_rows().add(rows);
  return rows;
}

std::vector<std::int64_t> sum_over_ranks(Stream& stream, Communicator& world, const char* label,
                                         const std::vector<std::int64_t>& values) {
  const Tensor<std::int64_t> sums = upload(stream, values, label);
  all_reduce(stream, world, {label}, sums);
  return download(stream, sums);
}

/// Rank 0 gets the locks, and no rank goes on before it has them.
DirectoryLocks lock_on_first_rank(Stream& stream, Communicator& world, FileSystem& files,
                                  const DirectoryUse& use) {
  DirectoryLocks locks;
  std::exception_ptr error;
  try {
    if (world.rank() == 0) locks = lock_directories(files, use);
  } catch (const std::runtime_error&) {
    error = std::current_exception();
  }
  io::run_on_all_ranks(stream, world, "lock checkpoint", {}, [error] {
    if (error) std::rethrow_exception(error);
  });
  return locks;
}

struct RankSave {
  RankShards held;
  io::SaveDirectory directory;
  std::int64_t optimizer_steps = 0;
  TrainingState state;
  std::vector<std::pair<std::string, SavedTensor>> unsharded;
  /// Each table's count of unsynced rows, and then the generation.
  std::vector<std::int64_t> census;
  std::unique_ptr<io::CheckpointWriter> writer;
  io::SavedFiles files;
  DirectoryLocks locks_for_commit;

  void take_census() {
    census.resize(held.config.tables.size() + 1);
    for (const auto& shard : held.shards)
      census[shard->table()] += count_of(unsynced_rows_of(*shard));
    if (held.rank == 0) census.back() = directory.begin(held.config, !state.tensors.empty());
  }

  void write_own_files() {
    const std::vector<bool> diverged(census.begin(), census.end() - 1);
    writer = std::make_unique<io::CheckpointWriter>(directory, census.back(), *held.codec,
                                                    held.config, held.plan, diverged);
    files = writer->write(
        held.rank, [&](io::ShardAddress address) { return contents_of(address); }, unsharded);
  }

  [[nodiscard]] io::ShardContents contents_of(io::ShardAddress address) const {
    TableShard& shard = **std::ranges::find_if(held.shards, [&](const auto& candidate) {
      return candidate->table() == address.table && candidate->shard() == address.shard;
    });
    const Range rows = held.geometry_of(shard).rows;
    io::ShardContents contents{
        {rows},
        {optimizer_steps, shifted(unsynced_rows_of(shard), rows.begin)},
        [&shard, rows](ShardField field, std::span<const std::int64_t> chunk) {
          RowValues values = shard.read(shifted(chunk, -rows.begin));
          return std::move(field_in(values, field));
        }};
    if (shard.store().sparse()) contents.rows.listed = shifted(shard.held_rows(), rows.begin);
    if (shard.remapper() != nullptr) contents.counters.collision = shard.remapper()->export_state();
    for (Resident& resident : contents.counters.collision.residents) resident.row += rows.begin;
    return contents;
  }
};

/// Keeps a sparse store sparse when it loads a table that was saved whole.
void drop_untouched_rows(const RowStore& fresh, RowValues& values) {
  RowValues first = fresh.read(values.rows);
  const std::size_t count = values.rows.size();
  RowValues kept;
  for (std::size_t i = 0; i < count; ++i) {
    const auto row_in = [&](RowValues& from, ShardField field) {
      const std::span<const float> all = field_in(from, field);
      return all.subspan(i * (all.size() / count), all.size() / count);
    };
    if (std::ranges::all_of(io::kValueFields, [&](ShardField field) {
          return std::ranges::equal(std::as_bytes(row_in(values, field)),
                                    std::as_bytes(row_in(first, field)));
        })) {
      continue;
    }
    kept.rows.push_back(values.rows[i]);
    for (const ShardField field : io::kValueFields) {
      std::ranges::copy(row_in(values, field), std::back_inserter(field_in(kept, field)));
    }
  }
  values = std::move(kept);
}

struct RankLoad {
  RankShards held;
  LoadedCheckpoint result;
  std::vector<float> position_weights;
  std::int64_t optimizer_steps = 0;

  void run(FileSystem& files, const std::string& directory) {
    io::CheckpointReader reader(files, directory);
    reader.require_model(held.config, held.plan);
    result = {reader.read_training_state(), std::vector<Conversion>(held.config.tables.size())};
    for (const auto& [key, range] : held.positions) {
      std::ranges::copy(reader.read_position_weights(key, range.size()),
                        std::back_inserter(position_weights));
    }
    for (const auto& shard : held.shards) {
      io::ShardLoader loader(reader, *held.codec, held.config, held.plan,
                             {shard->table(), shard->shard(), held.replica});
      load_rows(loader, *shard);
      load_counters(loader.counters(), *shard);
      result.conversions[shard->table()] += loader.conversion();
    }
  }

  void load_rows(io::ShardLoader& loader, TableShard& shard) const {
    const Shard& geometry = held.geometry_of(shard);
    loader.rows().for_each_chunk(geometry.columns.size(), [&](const auto& rows) {
      RowValues values{.rows = shifted(rows, -geometry.rows.begin)};
      for (const ShardField field : io::kValueFields) {
        if (io::shape_of(held.config.tables[shard.table()], field) == StateShape::None) continue;
        field_in(values, field) = loader.read(field, rows);
      }
      if (shard.store().sparse() && !loader.rows().listed)
        drop_untouched_rows(shard.store(), values);
      shard.write(values);
    });
  }

  void load_counters(ShardCounters counters, TableShard& shard) {
    const std::int64_t first_row = held.geometry_of(shard).rows.begin;
    optimizer_steps = std::max(optimizer_steps, counters.optimizer_steps);
    shard.unsynced_rows().add(shifted(counters.unsynced_rows, -first_row));
    if (shard.remapper() == nullptr) return;
    for (Resident& resident : counters.collision.residents) resident.row -= first_row;
    shard.remapper()->import_state(counters.collision);
  }
};

void sum_conversions(Stream& stream, Communicator& world, std::vector<Conversion>& conversions) {
  using Counts = std::array<std::int64_t, sizeof(Conversion) / sizeof(std::int64_t)>;
  std::vector<std::int64_t> counts;
  for (const Conversion& conversion : conversions) {
    std::ranges::copy(std::bit_cast<Counts>(conversion), std::back_inserter(counts));
  }
  counts = sum_over_ranks(stream, world, "checkpoint conversions", counts);
  auto next = counts.begin();
  for (Conversion& conversion : conversions) {
    Counts sums;
    next = std::ranges::copy_n(next, count_of(sums), sums.begin()).in;
    conversion = std::bit_cast<Conversion>(sums);
  }
}

}  // namespace

void save_checkpoint(Stream& stream, Communicator& world, FileSystem& files,
                     const std::string& directory, const ShardedEmbeddings& embeddings,
                     const TrainingState& state) {
  const auto save = std::make_shared<RankSave>(
      RankSave{{embeddings, world.rank()}, {files, directory}, embeddings.update_count()});
  if (world.rank() == 0) {
    save->state = state;
    save->unsharded.assign(state.tensors.begin(), state.tensors.end());
    const std::vector<float> weights = download(stream, embeddings.position_weights().values());
    for (const auto& [key, range] : save->held.positions) {
      save->unsharded.push_back(
          {key, {{range.size()}, to_vector(part_of(std::span(weights), range))}});
    }
  }
  DirectoryLocks locks = lock_on_first_rank(stream, world, files, {.written = directory});
  const std::vector<Region> regions = regions_of(save->held.shards);
  io::run_on_all_ranks(stream, world, "begin checkpoint", regions, [save] { save->take_census(); });
  const SignalHold hold;
  save->census = sum_over_ranks(stream, world, "checkpoint census", save->census);
  try {
    io::run_on_all_ranks(stream, world, "write checkpoint", regions,
                         [save] { save->write_own_files(); });
    for (const std::string& text : io::gather_on_first(
             stream, world, "checkpoint checksums", io::encode_manifest({.files = save->files}))) {
      save->files.merge(io::parse_manifest(text).files);
    }
  } catch (...) {
    if (world.rank() == 0) save->directory.abandon(save->census.back());
    throw;
  }
  // The lock must be free by the time that any rank returns, since it may load next.
  save->locks_for_commit = std::move(locks);
  io::run_on_all_ranks(stream, world, "commit checkpoint", {}, [save] {
    const DirectoryLocks held = std::move(save->locks_for_commit);
    if (save->held.rank != 0) return;
    save->directory.commit(save->census.back(), save->writer->manifest(save->state, save->files));
  });
}

LoadedCheckpoint load_checkpoint(Stream& stream, Communicator& world, FileSystem& files,
                                 const std::string& directory, ShardedEmbeddings& embeddings) {
  SHARDSIM_ASSERT(embeddings.update_count() == 0);
  const auto load = std::make_shared<RankLoad>(RankLoad{{embeddings, world.rank()}});
  {
    const DirectoryLocks locks = lock_on_first_rank(stream, world, files, {.read = directory});
    io::run_on_all_ranks(stream, world, "read checkpoint", regions_of(load->held.shards),
                         [load, &files, directory] { load->run(files, directory); });
  }
  if (const Tensor<float>& weights = embeddings.position_weights().values(); !weights.empty()) {
    enqueue_on_host(
        stream,
        {.label = "load position weights", .writes = {weights.region()}, .is_transfer = true},
        [load, to = weights.span()](HostAccess& host) {
          std::ranges::copy(load->position_weights, host.modify(to).begin());
        });
  }
  // A rank without shards has read no step count.
  const auto steps = upload(stream, std::vector{load->optimizer_steps}, "optimizer steps");
  embeddings.set_update_count(
      std::ranges::max(download(stream, all_gather(stream, world, {"optimizer steps"}, steps))));
  sum_conversions(stream, world, load->result.conversions);
  return std::move(load->result);
}

DataPosition verify_checkpoint(FileSystem& files, const std::string& directory,
                               const EmbeddingsConfig& config, const ShardingPlan& plan) {
  const DirectoryLocks locks = lock_directories(files, {.read = directory});
  io::CheckpointReader reader(files, directory);
  reader.require_model(config, plan);
  reader.verify();
  return reader.manifest().position;
}

void prepare_checkpoint_directory(FileSystem& files, const std::string& directory,
                                  const EmbeddingsConfig& config, bool saves_tensors) {
  const DirectoryLocks locks = lock_directories(files, {.written = directory});
  const io::SaveDirectory target(files, directory);
  const SignalHold hold;
  const std::string probe =
      target.path_of(io::draft_manifest_name(target.begin(config, saves_tensors)));
  static_cast<void>(files.create(probe));
  files.remove(probe);
}

}  // namespace shardsim
