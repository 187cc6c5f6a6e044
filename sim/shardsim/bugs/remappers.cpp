// Faulty managed collision.
#include <algorithm>
#include <map>

#include "shardsim/bugs/faults.h"
#include "shardsim/core/lookup.h"

namespace shardsim::sim::faults {
namespace {

// The table's ids keep their order, but each feature is taken to have an equal share of them.
void spread_deduplicated_ids_evenly(RankParts& parts) {
  wrap_remappers(parts, [note_run = parts.note_run](RemapCall& call) {
    if (!call.table.use_index_dedup) return call.forward();
    note_run();
    std::vector<RemapRun> singles;
    for (const RemapRun& run : call.runs) {
      for (std::size_t i = 0; i < run.ids.size(); ++i) {
        singles.push_back({0, run.ids.subspan(i, 1), run.rows.subspan(i, 1)});
      }
    }
    const std::size_t feature_count = features_of(call.table).size();
    for (std::size_t i = 0; i < singles.size(); ++i) {
      singles[i].feature_index = static_cast<std::int32_t>(i * feature_count / singles.size());
    }
    call.runs = singles;
    return call.forward();
  });
}

// A training step without ids ticks the clock and evicts when that is due, and does nothing else.
void tick_clock_in_evaluation(RankParts& parts) {
  wrap_remappers(parts, [note_run = parts.note_run](RemapCall& call) {
    const bool has_clock = call.table.managed_collision->kind == CollisionKind::Mch;
    if (call.step.training || !has_clock) return call.forward();
    note_run();
    std::vector<std::int64_t> evicted =
        call.remapper.remap({call.step.step, true, call.step.clock}, {});
    static_cast<void>(call.forward());
    return evicted;
  });
}

/// Collision shards that share a launch and a row-wise Adagrad. Their remappers hold this, so it
/// must not own them.
struct FusedGroup {
  std::vector<const Remapper*> by_table;
  std::vector<std::weak_ptr<TableShard>> by_feature;
};

// The reset is given a table's position, and looks it up in a list that has an entry per feature.
void reset_by_table_position(RankParts& parts) {
  const auto groups = std::make_shared<std::map<bool, FusedGroup>>();
  after_building(parts, [groups](Stream&, ShardedEmbeddings& embeddings) {
    groups->clear();
    for (const auto& shard : embeddings.held_shards()) {
      const TableConfig& table = embeddings.config().tables[shard->table()];
      if (!shard->remapper() || table.optimizer.type != OptimizerType::RowwiseAdagrad) continue;
      FusedGroup& group = (*groups)[table.pooling == Pooling::None];
      group.by_table.push_back(shard->remapper());
      group.by_feature.insert(group.by_feature.end(), features_of(table).size(), shard);
    }
  });
  wrap_remappers(parts, [groups, note_run = parts.note_run](RemapCall& call) {
    std::vector<std::int64_t> evicted = call.forward();
    const FusedGroup& group = (*groups)[call.table.pooling == Pooling::None];
    const auto own = std::ranges::find(group.by_table, call.wrapper);
    if (own == group.by_table.end()) return evicted;
    if (!evicted.empty()) note_run();
    const auto addressed = group.by_feature[own - group.by_table.begin()].lock();
    if (addressed->remapper() == call.wrapper) return evicted;
    addressed->working_store()->reset(evicted);
    return std::vector<std::int64_t>();
  });
}

}  // namespace

std::vector<Fault> remapper_faults() {
  return {{"mch-dedup-moves-ids-between-features", spread_deduplicated_ids_evenly},
          {"mch-eval-advances-eviction-clock", tick_clock_in_evaluation},
          {"mch-eviction-resets-neighbour-table", reset_by_table_position}};
}

}  // namespace shardsim::sim::faults
