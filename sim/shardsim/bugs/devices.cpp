// Faults in what a device waits for, and in what is put on it.
#include <algorithm>
#include <numeric>

#include "shardsim/bugs/faults.h"
#include "shardsim/core/initial_weights.h"

namespace shardsim::sim::faults {
namespace {

// The pool notes the device that it was told, and its rows stay where they were made.
void discard_device_move(RankParts& parts) {
  parts.find_device = [device = parts.device, note_run = parts.note_run](DeviceId) -> Device& {
    note_run();
    return *device;
  };
}

void draw_first_rows(TableShard& shard, const InitialWeights& initial) {
  // Rows that are made on demand cannot all be drawn, and these tell the copies apart as well.
  constexpr std::int64_t kMostRows = 4096;
  std::vector<std::int64_t> rows(std::min(shard.store().row_count(), kMostRows));
  std::iota(rows.begin(), rows.end(), 0);
  RowValues values = shard.read(rows);
  const std::int64_t width = shard.store().width();
  for (const std::int64_t row : rows) {
    initial.fill(row, 0, part_of(std::span(values.weights), {row * width, (row + 1) * width}));
  }
  shard.write(values);
}

// The copies start alike, and then each rank runs the initialiser again with its own seed.
void initialise_copies_again(RankParts& parts) {
  const Rank rank = parts.world->rank();
  after_building(
      parts, [rank, note_run = parts.note_run](Stream& main, ShardedEmbeddings& embeddings) {
        EmbeddingsConfig config = embeddings.config();
        config.seed += rank;
        for (const auto& shard : embeddings.held_shards()) {
          const ShardingType type = embeddings.plan().tables[shard->table()].sharding_type;
          if (type != ShardingType::DataParallel) continue;
          note_run();
          if (rank == 0) continue;
          enqueue_on_host(main, {.label = "initialise weights", .writes = shard->regions()},
                          [shard, initial = InitialWeights(config, config.tables[shard->table()])](
                              HostAccess&) { draw_first_rows(*shard, initial); });
        }
      });
}

}  // namespace

std::vector<Fault> device_faults() {
  return {{.bug = "pipeline-lookup-not-ordered-after-input-dist",
           .dropped_wait = "lookup waits for input dist"},
          {"pool-device-move-result-discarded", discard_device_move},
          {"data-parallel-replicas-initialised-apart", initialise_copies_again}};
}

}  // namespace shardsim::sim::faults
