// Faulty split rules and planners.
#include <algorithm>

#include "shardsim/bugs/faults.h"
#include "shardsim/core/traits.h"
#include "shardsim/plan/replication.h"

namespace shardsim::sim::faults {
namespace {

// Each rank scales the ZCH size by its own share of the rows, and takes every other rank's part to
// be the same size. That holds only if the shards are equal.
class SlotsFromLocalSize final : public SplitRule {
 public:
  explicit SlotsFromLocalSize(const RankParts& parts)
      : rank_(parts.world->rank()), note_run_(parts.note_run) {}

  SlotSplit split_slots(std::int64_t zch_size, std::int64_t row_count,
                        std::span<const Range> row_shards) const override {
    note_run_();
    const Range own_rows = row_shards[rank_ % row_shards.size()];
    const double share = static_cast<double>(own_rows.size()) / static_cast<double>(row_count);
    const auto own_slots = static_cast<std::int64_t>(static_cast<double>(zch_size) * share);
    SlotSplit split{.zch_size = own_slots * count_of(row_shards)};
    for (std::int64_t shard = 0; shard < count_of(row_shards); ++shard) {
      split.slots.push_back({shard * own_slots, (shard + 1) * own_slots});
    }
    return split;
  }

 private:
  Rank rank_;
  std::function<void()> note_run_;
};

void take_slots_from_local_size(RankParts& parts) {
  parts.sharding.parts.split_rule = std::make_shared<SlotsFromLocalSize>(parts);
}

// A shard's offset is its number times its size, which for an empty one is the first shard's.
class EmptyShardsAtZero final : public SplitRule {
 public:
  std::vector<Range> split_rows(std::int64_t row_count, std::int32_t shard_count) const override {
    std::vector<Range> shards = SplitRule::split_rows(row_count, shard_count);
    std::ranges::replace(shards, Range{row_count, row_count}, Range{0, 0});
    return shards;
  }
};

void misplace_empty_shards(RankParts& parts) {
  parts.sharding.parts.split_rule = std::make_shared<EmptyShardsAtZero>();
  // The planner also tries the rule on plans that it does not choose.
  const ShardingPlan plan = plan_of(parts);
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    const TableConfig& config = parts.config.tables[table];
    const bool has_own_rows = !config.row_sizes.empty() || !config.row_capacities.empty();
    if (splits_rows(plan.tables[table].sharding_type) && !has_own_rows) parts.note_run();
  }
}

// The unfused reference is given the plan of its model, which has been edited already.
template <typename Edit>
void edit_sharded_tables(RankParts& parts, const Edit& edit) {
  if (parts.sharding.plan) return;
  ShardingPlan plan = plan_of(parts);
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    if (plan.tables[table].sharding_type == ShardingType::DataParallel) continue;
    edit(parts.config.tables[table], plan.tables[table], plan);
  }
  parts.sharding.plan = std::move(plan);
}

void cap_shards_at_row_count(RankParts& parts) {
  edit_sharded_tables(parts, [&](const TableConfig&, TablePlan& table, const ShardingPlan&) {
    if (table.sharding_type != ShardingType::RowWise) return;
    parts.note_run();
    if (table.row_count >= table.row_shard_count) return;
    std::erase_if(table.shards, [](const Shard& shard) { return shard.rows.size() == 0; });
    table.row_shard_count = static_cast<std::int32_t>(table.shards.size());
  });
}

// Without a width of its own the table is cut at the default one, however many ranks are listed.
std::vector<Range> blocks_ignoring_ranks(const TableConfig& config, const TablePlan& table) {
  constexpr std::int64_t kDefaultWidth = 128;
  if (config.min_partition == 0 && config.column_sizes.empty()) {
    return SplitRule().split_columns(table.column_count, kDefaultWidth);
  }
  std::vector<Range> blocks;
  blocks.reserve(table.shards.size());
  for (const Shard& shard : table.shards) blocks.push_back(shard.columns);
  return blocks;
}

void zip_blocks_with_ranks(RankParts& parts) {
  edit_sharded_tables(parts, [&](const TableConfig& config, TablePlan& table, const ShardingPlan&) {
    if (table.sharding_type != ShardingType::ColumnWise || config.ranks.empty()) return;
    parts.note_run();
    const std::vector<Range> blocks = blocks_ignoring_ranks(config, table);
    table.shards.resize(std::min(blocks.size(), config.ranks.size()), Shard(table.shards.front()));
    for (std::size_t block = 0; block < table.shards.size(); ++block) {
      table.shards[block].rank = config.ranks[block];
      table.shards[block].columns = blocks[block];
    }
  });
}

void collect_shards_of_all_replicas(RankParts& parts) {
  edit_sharded_tables(parts, [&](const TableConfig&, TablePlan& table, const ShardingPlan& plan) {
    if (parts.config.replication.sharding_group_size > 0) parts.note_run();
    const std::vector<Shard> own = table.shards;
    for (std::int32_t replica = 1; replica < plan.world.size / plan.group.size; ++replica) {
      table.shards.insert(table.shards.end(), own.begin(), own.end());
    }
  });
}

void take_shape_from_local_data(RankParts& parts) {
  const auto edit = [&](const TableConfig&, TablePlan& table, const ShardingPlan& plan) {
    parts.note_run();
    const Rank rank = parts.world->rank();
    const std::vector<Rank> group =
        sharding_group_of(parts.config.replication, plan.world, WorldRank{rank});
    const auto is_own = [&](const Shard& shard) { return group[shard.rank] == rank; };
    if (std::ranges::any_of(table.shards, is_own)) return;
    table.column_count = 0;
    // Routing among several row shards divides by the height.
    if (table.row_shard_count == 1) table.row_count = 0;
  };
  edit_sharded_tables(parts, edit);
}

}  // namespace

std::vector<Fault> plan_faults() {
  return {{"mch-global-size-from-local", take_slots_from_local_size},
          {"ckpt-empty-shard-displaces-real-shard", misplace_empty_shards},
          {"rw-fewer-rows-than-ranks", cap_shards_at_row_count},
          {"cw-manual-plan-drops-columns", zip_blocks_with_ranks},
          {"2d-state-built-over-global-group", collect_shards_of_all_replicas},
          {"ckpt-rank-without-shard-reports-empty-shape", take_shape_from_local_data}};
}

}  // namespace shardsim::sim::faults
