#include <algorithm>
#include <limits>
#include <set>

#include "shardsim/fuzz/conditions.h"

namespace shardsim::sim::fuzz {
namespace {

using Bag = std::vector<std::int64_t>;

template <typename Predicate>
bool any_bag(Run run, Predicate holds) {
  return std::ranges::any_of(run.lookups, [&](const RecordedLookup* lookup) {
    return std::ranges::any_of(lookup->ids, holds);
  });
}

template <typename Predicate>
bool any_id(Run run, Predicate holds) {
  return any_bag(run, [&](const Bag& bag) { return std::ranges::any_of(bag, holds); });
}

/// Of the rows that were looked up.
template <typename Predicate>
bool any_row(Run run, Predicate holds) {
  return std::ranges::any_of(run.lookups, [&](const RecordedLookup* lookup) {
    return std::ranges::any_of(lookup->remapped ? *lookup->remapped : lookup->ids,
                               [&](const Bag& bag) { return std::ranges::any_of(bag, holds); });
  });
}

template <typename Predicate>
bool any_shard(Run run, Predicate holds) {
  return std::ranges::any_of(run.summary.shards, holds);
}

bool has_uneven_shards(Run run, std::size_t axis) {
  return any_shard(run, [&](const Tile& tile) {
    return tile.sizes[axis] != run.summary.shards.front().sizes[axis];
  });
}

bool holds_row(const Tile& tile, std::int64_t row) {
  return row >= tile.offsets[0] && row - tile.offsets[0] < tile.sizes[0];
}

bool has_rank_with_nothing(Run run) {
  std::set<Rank> holders;
  for (const TableSummary& table : run.verdict.tables) {
    for (const Tile& tile : table.shards) {
      if (tile.sizes[0] > 0) holders.insert(tile.rank);
    }
  }
  const std::int32_t group_size = run.scenario.embeddings.replication.sharding_group_size;
  return count_of(holders) < (group_size > 0 ? group_size : run.scenario.world_size);
}

bool has_rank_with_two_shards(Run run) {
  std::set<Rank> holders;
  return any_shard(run, [&](const Tile& tile) { return !holders.insert(tile.rank).second; });
}

bool has_shard_without_ids(Run run) {
  return run.summary.activity.ids > 0 && any_shard(run, [&](const Tile& tile) {
           return tile.sizes[0] > 0 &&
                  !any_row(run, [&](std::int64_t row) { return holds_row(tile, row); });
         });
}

bool reads_both_sides_of_a_boundary(Run run) {
  const auto reads = [&](std::int64_t wanted) {
    return any_row(run, [&](std::int64_t row) { return row == wanted; });
  };
  return any_shard(run, [&](const Tile& tile) {
    return tile.offsets[0] > 0 && reads(tile.offsets[0]) && reads(tile.offsets[0] - 1);
  });
}

bool reads_local_row_from(Run run, std::int64_t least) {
  return any_shard(run, [&](const Tile& tile) {
    return tile.sizes[0] > least && any_row(run, [&](std::int64_t row) {
             return holds_row(tile, row) && row - tile.offsets[0] >= least;
           });
  });
}

bool reads_row_from(Run run, std::int64_t least) {
  return any_row(run, [&](std::int64_t row) { return row >= least; });
}

bool has_id(Run run, std::int64_t wanted) {
  return any_id(run, [&](std::int64_t id) { return id == wanted; });
}

bool repeats_an_id(Bag bag) {
  std::ranges::sort(bag);
  return std::ranges::adjacent_find(bag) != bag.end();
}

bool has_empty_batch(Run run) {
  return std::ranges::any_of(run.lookups, [](const auto* lookup) { return lookup->ids.empty(); });
}

bool has_batch_of_empty_bags(Run run) {
  return std::ranges::any_of(run.lookups, [](const RecordedLookup* lookup) {
    return !lookup->ids.empty() && std::ranges::all_of(lookup->ids, &Bag::empty);
  });
}

bool has_shard_without_slots(Run run) {
  for (std::size_t i = 0; i < run.summary.zch_sizes.size(); ++i) {
    if (run.summary.zch_sizes[i] == 0 && run.summary.shards[i].sizes[0] > 0) return true;
  }
  return false;
}

bool resumes_on_another_world(Run run) {
  const auto& checkpoint = run.scenario.checkpoint;
  const auto check = std::ranges::find(run.verdict.checks,
                                       checks::name_of_check(checks::Check::CheckpointRoundtrip),
                                       &CheckResult::name);
  return checkpoint && checkpoint->world_size > 0 &&
         checkpoint->world_size != run.scenario.world_size && check != run.verdict.checks.end() &&
         check->compared > 0;
}

std::vector<Condition> list_edges() {
  using Limits = std::numeric_limits<std::int64_t>;
  return {
      {"one rank", [](Run run) { return run.scenario.world_size == 1; }},
      {"fewer rows than ranks",
       [](Run run) { return run.config.num_embeddings < run.scenario.world_size; }},
      {"uneven row shards", [](Run run) { return has_uneven_shards(run, 0); }},
      {"uneven column blocks", [](Run run) { return has_uneven_shards(run, 1); }},
      {"empty shard",
       [](Run run) { return any_shard(run, [](const Tile& tile) { return tile.sizes[0] == 0; }); }},
      {"rank that holds nothing", has_rank_with_nothing},
      {"rank with two shards of a table", has_rank_with_two_shards},
      {"shard that gets no id", has_shard_without_ids},
      {"table that gets no id",
       [](Run run) { return !run.lookups.empty() && run.summary.activity.ids == 0; }},
      {"empty batch", has_empty_batch},
      {"batch of empty bags", has_batch_of_empty_bags},
      {"empty bag", [](Run run) { return any_bag(run, &Bag::empty); }},
      {"bag of more than 32 ids",
       [](Run run) { return any_bag(run, [](const Bag& bag) { return bag.size() > 32; }); }},
      {"id twice in a bag", [](Run run) { return any_bag(run, repeats_an_id); }},
      {"last row", [](Run run) { return reads_row_from(run, run.config.num_embeddings - 1); }},
      {"both sides of a shard boundary", reads_both_sides_of_a_boundary},
      {"row from 2^31", [](Run run) { return reads_row_from(run, 1LL << 31); }},
      {"row from 2^32", [](Run run) { return reads_row_from(run, 1LL << 32); }},
      {"local row from 2^31", [](Run run) { return reads_local_row_from(run, 1LL << 31); }},
      {"local row from 2^32", [](Run run) { return reads_local_row_from(run, 1LL << 32); }},
      {"negative id", [](Run run) { return any_id(run, [](std::int64_t id) { return id < 0; }); }},
      {"id -1", [](Run run) { return has_id(run, -1); }},
      {"id -2^63", [](Run run) { return has_id(run, Limits::min()); }},
      {"id 2^63-1", [](Run run) { return has_id(run, Limits::max()); }},
      {"replaced id", [](Run run) { return run.summary.activity.replaced_ids > 0; }},
      {"dropped id",
       [](Run run) { return any_row(run, [](std::int64_t row) { return row == kNoRow; }); }},
      {"shard without collision slots", has_shard_without_slots},
      {"checkpoint loaded on another world", resumes_on_another_world},
      {"collision hit", [](Run run) { return run.summary.activity.hits > 0; }},
      {"collision miss", [](Run run) { return run.summary.activity.misses > 0; }},
      {"eviction", [](Run run) { return run.summary.activity.evictions > 0; }},
      {"eviction of a trained row",
       [](Run run) { return run.summary.activity.trained_evictions > 0; }},
  };
}

}  // namespace

const std::vector<Condition>& edge_conditions() {
  static const std::vector<Condition> kEdges = list_edges();
  return kEdges;
}

}  // namespace shardsim::sim::fuzz
