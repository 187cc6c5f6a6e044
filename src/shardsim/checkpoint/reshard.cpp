#include "shardsim/checkpoint/reshard.h"

#include <memory>
#include <utility>

#include "shardsim/checkpoint/checkpoint_writer.h"
#include "shardsim/os/file_system.h"
#include "shardsim/os/interruption.h"

namespace shardsim {
namespace {

class Resharder {
 public:
  Resharder(FileSystem& files, const std::string& directory, const EmbeddingsConfig& config,
            const ShardingPlan& plan, std::int64_t whole_shard_limit_bytes)
      : reader_(files, directory), config_(config), plan_(plan), limit_(whole_shard_limit_bytes) {
    reader_.require_model(config, plan);
    // The old files may be about to go, so damage to a part that this plan drops counts too.
    reader_.verify();
    result_ = {reader_.manifest().world_size, reader_.manifest().position,
               std::vector<ReshardedTable>(config.tables.size())};
  }

  ReshardResult count() {
    for (std::int32_t table = 0; table < count_of(plan_.tables); ++table) {
      const TablePlan& layout = plan_.tables[table];
      for (std::int32_t shard = 0; shard < layout.column_block_count() * layout.row_shard_count;
           ++shard) {
        count_shard({table, shard});
      }
    }
    return result_;
  }

  ReshardResult write(const io::SaveDirectory& directory, std::int64_t generation) {
    ReshardResult result = count();
    const TrainingState state = reader_.read_training_state();
    const auto tensors = unsharded_tensors(state);
    const io::CheckpointWriter writer(directory, generation, codec_, config_, plan_,
                                      tables_that_keep_replicas());
    const SignalHold hold;
    io::SavedFiles files;
    try {
      for (Rank rank = 0; rank < plan_.world.size; ++rank) {
        files.merge(writer.write(
            rank, [&](io::ShardAddress address) { return contents_of(address); }, tensors));
      }
    } catch (const std::exception&) {
      directory.abandon(generation);
      throw;
    }
    for (const auto& file : files) result.files.push_back(file.first);
    directory.commit(generation, writer.manifest(state, std::move(files)));
    return result;
  }

 private:
  io::ShardContents contents_of(io::ShardAddress address) {
    const auto loader = std::make_shared<io::ShardLoader>(reader_, codec_, config_, plan_, address);
    return {rows_to_write(address, *loader), loader->counters(),
            [loader](ShardField field, std::span<const std::int64_t> rows) {
              return loader->read(field, rows);
            }};
  }

  [[nodiscard]] io::RowList rows_to_write(io::ShardAddress address,
                                          const io::ShardLoader& loader) const {
    const TableConfig& table = config_.tables[address.table];
    const Shard& shard = plan_.tables[address.table].shards[address.shard];
    std::int64_t row_bytes = 0;
    for (const ShardField field : io::kValueFields) {
      if (io::shape_of(table, field) == StateShape::None) continue;
      row_bytes += io::entry_for(table, field, 1, shard.columns.size()).size_bytes();
    }
    return shard.rows.size() <= limit_ / row_bytes ? io::RowList{shard.rows} : loader.rows();
  }

  void count_shard(io::ShardAddress address) {
    const TableConfig& table = config_.tables[address.table];
    io::ShardLoader loader(reader_, codec_, config_, plan_, address);
    for (const ShardField field : io::kValueFields) {
      if (io::shape_of(table, field) != StateShape::PerRow) continue;
      loader.rows().for_each_chunk(
          1, [&](const auto& rows) { static_cast<void>(loader.read(field, rows)); });
    }
    ReshardedTable& outcome = result_.tables[address.table];
    outcome.conversion += loader.conversion();
    const io::RowList rows = rows_to_write(address, loader);
    outcome.whole = outcome.whole && rows.size() == rows.shard.size();
  }

  [[nodiscard]] std::vector<bool> tables_that_keep_replicas() const {
    std::vector<bool> keeps(config_.tables.size());
    for (std::int32_t table = 0; table < count_of(keeps); ++table) {
      keeps[table] = reader_.table(config_.tables[table].name).replica_count() ==
                     io::replica_count_of(plan_, table);
    }
    return keeps;
  }

  std::vector<std::pair<std::string, SavedTensor>> unsharded_tensors(const TrainingState& state) {
    std::vector<std::pair<std::string, SavedTensor>> tensors(state.tensors.begin(),
                                                             state.tensors.end());
    for (const Lookup& lookup : lookups_of(config_.tables)) {
      if (!config_.tables[lookup.table].feature_processor) continue;
      const std::string key = codec_.position_weights_key(lookup);
      tensors.emplace_back(key, reader_.read_tensor(key));
    }
    return tensors;
  }

  io::CheckpointReader reader_;
  CheckpointCodec codec_;
  const EmbeddingsConfig& config_;
  const ShardingPlan& plan_;
  std::int64_t limit_;
  ReshardResult result_;
};

}  // namespace

ReshardResult reshard_checkpoint(FileSystem& files, const std::string& directory,
                                 const EmbeddingsConfig& config, const ShardingPlan& plan,
                                 const ReshardOptions& options) {
  // Locking makes the destination, which a mistyped source must not leave behind.
  io::CheckpointReader(files, directory).require_model(config, plan);
  const DirectoryLocks locks = lock_directories(files, {directory, options.destination});
  const io::SaveDirectory destination(files, options.destination.value_or(""));
  const bool has_tensors = !io::read_manifest(files, directory).tensors.empty();
  const std::int64_t generation = options.destination ? destination.begin(config, has_tensors) : 0;
  Resharder resharder(files, directory, config, plan, options.whole_shard_limit_bytes);
  return options.destination ? resharder.write(destination, generation) : resharder.count();
}

EmbeddingsConfig unsharded(EmbeddingsConfig config) {
  config.replication = {};
  config.topology = {};
  for (TableConfig& table : config.tables) {
    table.sharding_type = ShardingType::TableWise;
    table.sharding_types.clear();
    table.ranks.clear();
    table.min_partition = 0;
    table.row_sizes.clear();
    table.row_capacities.clear();
    table.column_sizes.clear();
  }
  return config;
}

}  // namespace shardsim
